"""The account's CloudFormation stack, which `orchestrator setup` makes."""

from dataclasses import dataclass
from typing import Any

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError

STACK_NAME = "orchestrator"


@dataclass(frozen=True)
class StackOutputs:
    """The resources of the stack that a job uses."""

    role: str
    bucket: str
    repository: str  # its URI
    submitter_policy: str = ""
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()
    topic: str = ""
    supervisor: str = ""  # the version of the function's package; empty without `setup --supervisor`
    other_topics: tuple[str, ...] = ()
    secret_prefix: str = ""
    changed: float = 0  # when the stack last was, in seconds since the epoch


def stack_outputs(aws: Aws) -> StackOutputs | None:
    """Return the stack's outputs, or None if the region has no finished stack."""
    stack = describe_stack(aws) or {}
    outputs = {entry["OutputKey"]: entry["OutputValue"] for entry in stack.get("Outputs", ())}
    if not {"RoleArn", "Bucket", "RepositoryUri"} <= outputs.keys():
        return None
    return StackOutputs(
        role=outputs["RoleArn"],
        bucket=outputs["Bucket"],
        repository=outputs["RepositoryUri"],
        submitter_policy=outputs.get("SubmitterPolicyArn", ""),
        subnets=tuple(filter(None, outputs.get("Subnets", "").split(","))),
        security_groups=tuple(filter(None, [outputs.get("SecurityGroup")])),
        topic=outputs.get("TopicArn", ""),
        supervisor=outputs.get("SupervisorVersion", ""),
        other_topics=tuple(filter(None, parameters_of(stack).get("TopicArns", "").split(","))),
        secret_prefix=parameters_of(stack).get("SecretPrefix", ""),
        changed=(stack.get("LastUpdatedTime") or stack["CreationTime"]).timestamp(),
    )


def parameters_of(stack: dict[str, Any] | None) -> dict[str, str]:
    return {entry["ParameterKey"]: entry.get("ParameterValue", "") for entry in (stack or {}).get("Parameters", ())}


def describe_stack(aws: Aws, name_or_id: str = STACK_NAME) -> dict[str, Any] | None:
    try:
        return dict(aws.client("cloudformation").describe_stacks(StackName=name_or_id)["Stacks"][0])
    except AwsError as error:
        if error.code == "ValidationError" and "does not exist" in error.detail:
            return None
        raise
