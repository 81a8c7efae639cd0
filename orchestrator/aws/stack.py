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


def stack_outputs(aws: Aws) -> StackOutputs | None:
    """Return the stack's outputs, or None if the region has no finished stack."""
    outputs = {entry["OutputKey"]: entry["OutputValue"] for entry in (describe_stack(aws) or {}).get("Outputs", ())}
    if not {"RoleArn", "Bucket", "RepositoryUri"} <= outputs.keys():
        return None
    return StackOutputs(
        role=outputs["RoleArn"],
        bucket=outputs["Bucket"],
        repository=outputs["RepositoryUri"],
        submitter_policy=outputs.get("SubmitterPolicyArn", ""),
        subnets=tuple(filter(None, outputs.get("Subnets", "").split(","))),
        security_groups=tuple(filter(None, [outputs.get("SecurityGroup")])),
    )


def describe_stack(aws: Aws, name_or_id: str = STACK_NAME) -> dict[str, Any] | None:
    try:
        return dict(aws.client("cloudformation").describe_stacks(StackName=name_or_id)["Stacks"][0])
    except AwsError as error:
        if error.code == "ValidationError" and "does not exist" in error.detail:
            return None
        raise
