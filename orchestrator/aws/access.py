"""Checks of what an execution role may do, and of what a security group lets through."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError


def trusts_sagemaker(aws: Aws, role_arn: str) -> bool | None:
    """Return whether SageMaker may assume the role, or None if there is no such role."""
    try:
        role = aws.client("iam").get_role(RoleName=role_arn.rpartition("/")[2])["Role"]
    except AwsError as error:
        if error.code == "NoSuchEntity":
            return None
        raise
    return any(
        statement.get("Effect") == "Allow"
        and isinstance(principal := statement.get("Principal"), dict)
        and "sagemaker.amazonaws.com" in _listed(principal.get("Service"))
        for statement in _listed(role["AssumeRolePolicyDocument"].get("Statement"))
    )


def is_allowed(aws: Aws, role_arn: str, action: str, resource_arn: str) -> bool:
    """Return whether the role's own policies allow the action. A bucket's policy may still allow more."""
    response = aws.client("iam").once(  # no retries, as this only ever advises
        "simulate_principal_policy", PolicySourceArn=role_arn, ActionNames=[action], ResourceArns=[resource_arn]
    )
    return all(result["EvalDecision"] == "allowed" for result in response["EvaluationResults"])


def closed_directions(aws: Aws, group_ids: Sequence[str]) -> list[str]:
    """Return the directions, `ingress` or `egress`, in which no group allows all traffic among the groups' nodes."""
    groups = aws.client("ec2").describe_security_groups(GroupIds=list(group_ids))["SecurityGroups"]

    def opens_to_nodes(rule: Mapping[str, Any]) -> bool:
        others = (pair.get("GroupId") for pair in rule.get("UserIdGroupPairs", ()))
        return rule["IpProtocol"] == "-1" and any(other in group_ids for other in others)

    return [
        direction
        for direction, field in (("ingress", "IpPermissions"), ("egress", "IpPermissionsEgress"))
        if not any(opens_to_nodes(rule) for group in groups for rule in group.get(field, ()))
    ]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
