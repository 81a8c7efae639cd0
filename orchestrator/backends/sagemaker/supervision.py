"""Whether the account's supervisor function will look after a run, and whether it works."""

import os
import re
import time
from collections.abc import Iterator

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.messages import read_secret
from orchestrator.aws.s3 import list_objects, split_uri
from orchestrator.aws.stack import StackOutputs, stack_outputs
from orchestrator.aws.supervisor import why_outdated
from orchestrator.backends.sagemaker.control import heartbeat_uri
from orchestrator.contract.durations import format_duration
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, variable_of
from orchestrator.job.request.fleets import is_pending_limit_kept
from orchestrator.job.request.submission import RunPolicy

UPDATE_FIX = "run `orchestrator setup --supervisor`"

_SILENT_SECONDS = 16 * 60  # three turns of the timer


def review_supervision(aws: Aws, policy: RunPolicy) -> tuple[str | None, list[str]]:
    """Return why only a following client will decide about the run, if so, and any other warnings."""
    needs = [key for key, is_used in _needs(policy).items() if is_used]
    if not needs:
        return None, []
    try:
        stack = stack_outputs(aws)
        problem = why_not_supervised(aws, stack, policy)
    except AwsError as error:
        stack, problem = None, f"it is not known whether the account has a supervisor ({error.brief})"
    if problem or not stack:
        keys = f"{', '.join(needs[:-1])} and {needs[-1]} work" if needs[1:] else f"{needs[0]} works"
        follows = "it, as `sweep` and `status --watch` do" if policy.sweep else "this run, as `submit` and `logs -f` do"
        return f"{keys} only while a client follows {follows}: {problem}", list(_unread_addresses(aws, policy))
    outdated = why_outdated(stack.supervisor, check_botocore=False)
    return None, [*([f"{outdated}; {UPDATE_FIX}"] if outdated else []), *unreachable_targets(stack, policy)]


def why_not_supervised(aws: Aws, stack: StackOutputs | None, policy: RunPolicy | None) -> str | None:
    """Return why the function will not look after this run, or with None after any."""
    if not stack or not stack.supervisor:
        return f"the account has no supervisor in {aws.region}; {UPDATE_FIX}"
    if policy:
        request = policy.choices[0].request
        if split_uri(variable_of(request, MANIFEST_VARIABLE) or "")[0] != stack.bucket:
            return "the supervisor watches only the stack's bucket; leave `bucket` out"
        if (policy.times or policy.sweep) and request["RoleArn"] != stack.role:
            return "the supervisor starts jobs only with the stack's role; leave `role` out"
    last = max([stack.changed, *(beat.modified for beat in list_objects(aws, heartbeat_uri(stack.bucket)))])
    if (silent := time.time() - last) > _SILENT_SECONDS:
        return (
            f"the supervisor has not run for {format_duration(silent)}; see that its timer is enabled in EventBridge, "
            "and read its log, /orchestrator/supervisor in CloudWatch"
        )
    return None


def unreachable_targets(stack: StackOutputs, policy: RunPolicy) -> Iterator[str]:
    """Yield a warning for each target of `notify` that the function's role does not cover."""
    for topic in (target.removeprefix("sns:") for target in policy.notify if target.startswith("sns:")):
        if topic not in (stack.topic, *stack.other_topics):
            yield f"the supervisor may not publish to {topic}; allow it with `orchestrator setup --topic {topic}`"
    for name, reference in policy.secrets.items():
        path = re.sub(r"^\w+:(arn:.*?:(secret:|parameter/))?/?", "", reference)
        if not path.startswith(stack.secret_prefix):
            yield f"the supervisor may not read the secret {name}, whose name must start with {stack.secret_prefix}"


def _unread_addresses(aws: Aws, policy: RunPolicy) -> Iterator[str]:
    for name, reference in policy.secrets.items():
        try:
            read_secret(aws, reference)
        except AwsError as error:
            if name not in os.environ:
                yield f"this client cannot read the address of webhook:{name}, so export {name}: {error.brief}"


def _needs(policy: RunPolicy) -> dict[str, bool]:
    # SageMaker itself keeps a budget, and the wait of an on-demand job for accelerators.
    stops_waiting = any(choice.max_pending and not is_pending_limit_kept(choice.request) for choice in policy.choices)
    needs = {"relaunch": policy.times > 0, "notify": bool(policy.notify), "max_pending": stops_waiting}
    return {"the sweep's queue": bool(policy.sweep), **needs}
