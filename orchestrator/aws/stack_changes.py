"""Creating and updating the stack, with the changes known before they are made."""

import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.s3 import write_object
from orchestrator.aws.stack import STACK_NAME, describe_stack, parameters_of, stack_outputs
from orchestrator.aws.supervisor import CODE_PREFIX, build_package, package_version
from orchestrator.contract.errors import OrchestratorError

_WAIT_SECONDS = 3600
_NO_CHANGES = re.compile("didn't contain changes|No updates are to be performed")


@dataclass(frozen=True)
class ResourceChange:
    """What CloudFormation would do to one resource."""

    action: str  # Add, Modify, Replace or Remove
    resource: str
    kind: str


@dataclass(frozen=True)
class Proposal:
    """The changes that would bring the stack up to date, and the function that makes them."""

    changes: list[ResourceChange]  # empty when the stack is up to date
    apply: Callable[[], None]  # returns when the stack is ready


_NOTHING = Proposal([], lambda: None)


def template() -> str:
    in_wheel = Path(__file__).with_name("template.yaml")
    return (in_wheel if in_wheel.exists() else Path(__file__).parents[2] / "infra" / "template.yaml").read_text()


@contextmanager
def propose(aws: Aws, parameters: Mapping[str, str]) -> Iterator[Proposal]:
    """Yield the changes that the template and these parameters would make.

    Parameters that are not given keep their values. A proposal that is not applied leaves nothing behind.
    """
    stack = _stable_stack(aws, STACK_NAME)
    previous = parameters_of(stack)
    if stack and "CreateVpc" not in previous:
        raise OrchestratorError(
            f"a stack named {STACK_NAME} exists in {aws.region}, but setup did not make it and leaves it alone; "
            "use another region, or put role and bucket in your job files"
        )
    outline = yaml.load(template(), yaml.BaseLoader)  # this loader passes over CloudFormation's tags
    values = {
        key: {**previous, **parameters}.get(key, entry["Default"]) for key, entry in outline["Parameters"].items()
    }
    token = f"setup-{uuid.uuid4().hex}"
    if stack:
        yield from _update(aws, stack["StackId"], values, token)
        return

    def create() -> None:
        # A stack that failed to come up cannot be updated, so it is removed, and setup can simply be run again.
        created = aws.client("cloudformation").create_stack(
            **_definition(values | {"SupervisorVersion": ""}),
            OnFailure="DELETE",
            RetainExceptOnCreate=True,
            ClientRequestToken=token,
        )
        _await_success(aws, created["StackId"], token)
        if values["SupervisorVersion"]:  # in a second step, as its code must be in the bucket that the first made
            with propose(aws, parameters) as second:
                second.apply()

    has_supervisor = bool(values["SupervisorVersion"])
    holds = {"HasVpc": values["CreateVpc"] == "true", "HasSupervisor": has_supervisor, None: True}
    holds["HasEmail"] = has_supervisor and bool(values["Email"])
    resources = {name: entry for name, entry in outline["Resources"].items() if holds[entry.get("Condition")]}
    yield Proposal([ResourceChange("Add", name, entry["Type"]) for name, entry in resources.items()], create)


def _definition(values: Mapping[str, str]) -> dict[str, Any]:
    body = template()
    if not values["SupervisorVersion"]:
        # CloudFormation would skip these resources anyway. Its emulators see a change only in a template's text.
        body = re.sub(r"^  \w+:\n    Type: .*\n    Condition: Has(Supervisor|Email)\n(    .*\n)+", "", body, flags=re.M)
    return {
        "StackName": STACK_NAME,
        "TemplateBody": body,
        "Parameters": [{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()],
        "Capabilities": ["CAPABILITY_IAM"],
    }


def _update(aws: Aws, stack_id: str, values: Mapping[str, str], token: str) -> Iterator[Proposal]:
    client, definition = aws.client("cloudformation"), _definition(values)
    change_set = {"StackName": STACK_NAME, "ChangeSetName": token}
    executed = False

    def execute() -> None:
        nonlocal executed
        if values["SupervisorVersion"] == package_version() and (stack := stack_outputs(aws)):
            write_object(aws, f"s3://{stack.bucket}/{CODE_PREFIX}/{package_version()}.zip", build_package())
        client.execute_change_set(**change_set, ClientRequestToken=token)
        executed = True
        _await_success(aws, stack_id, token)

    try:
        client.create_change_set(**definition, ChangeSetName=token, ChangeSetType="UPDATE", ClientToken=token)
    except AwsError as error:
        if not _NO_CHANGES.search(error.detail):
            raise
        yield _NOTHING
        return
    try:
        for _ in _polls():
            described = client.describe_change_set(**change_set)
            if described["Status"] not in ("CREATE_PENDING", "CREATE_IN_PROGRESS"):
                break
        reason = described.get("StatusReason", "")
        if described["Status"] != "FAILED":
            changes = [_change(entry["ResourceChange"]) for entry in described.get("Changes", ())]
            yield Proposal(changes or [ResourceChange("Modify", "parameters and outputs", "")], execute)
        elif _NO_CHANGES.search(reason):
            yield _NOTHING
        else:
            raise OrchestratorError(f"CloudFormation refused the changes: {reason}; fix that and run setup again")
    finally:
        if not executed:
            client.delete_change_set(**change_set)


def _await_success(aws: Aws, stack_id: str, token: str) -> None:
    stack = _stable_stack(aws, stack_id)
    if stack and stack["StackStatus"] in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
        return
    failures = [
        f"{event['LogicalResourceId']}: {event.get('ResourceStatusReason', '')}"
        for event in aws.client("cloudformation").items("describe_stack_events", "StackEvents", StackName=stack_id)
        if event["ResourceStatus"].endswith("_FAILED") and event.get("ClientRequestToken") == token
    ]
    cause = failures[-1] if failures else "its events in the CloudFormation console say why"  # the earliest
    raise OrchestratorError(f"the stack's changes failed and were undone ({cause}); fix that and run setup again")


def _stable_stack(aws: Aws, name_or_id: str) -> dict[str, Any] | None:
    """Wait until no change is in progress, and return the stack, or None if there is none."""
    for _ in _polls():
        stack = describe_stack(aws, name_or_id)
        status = stack["StackStatus"] if stack else "DELETE_COMPLETE"
        if not status.endswith("_IN_PROGRESS") or status == "REVIEW_IN_PROGRESS":
            break
    return None if status == "DELETE_COMPLETE" else stack


def _polls() -> Iterator[None]:
    deadline, pause = time.monotonic() + _WAIT_SECONDS, 0.25
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, 5)
    raise OrchestratorError(f"the stack {STACK_NAME} is still changing after an hour; see the CloudFormation console")


def _change(change: Mapping[str, Any]) -> ResourceChange:
    action = "Replace" if change.get("Replacement") == "True" else change["Action"]
    return ResourceChange(action, change["LogicalResourceId"], change["ResourceType"])
