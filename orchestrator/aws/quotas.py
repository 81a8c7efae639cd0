"""SageMaker's quotas for training jobs."""

from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError

RUN_TIME_QUOTA = "Longest run time for a training job"


@dataclass(frozen=True)
class Quota:
    """A SageMaker quota, as Service Quotas lists it."""

    name: str
    code: str
    value: float

    def how_to_raise(self, needed: int, region: str) -> str:
        return (
            "raise it in the Service Quotas console, or with `aws service-quotas request-service-quota-increase "
            f"--service-code sagemaker --quota-code {self.code} --desired-value {needed} --region {region}`"
        )


def read_quotas(aws: Aws, names: Iterable[str]) -> dict[str, Quota]:
    """Return the account's own quotas, or else AWS's defaults. A quota that neither listing has is left out."""
    wanted = {name.lower(): name for name in names}
    found: dict[str, Quota] = {}
    client = aws.client("service-quotas")
    for listing in ("list_service_quotas", "list_aws_default_service_quotas"):
        try:
            entries = client.items(listing, "Quotas", ServiceCode="sagemaker", MaxResults=100)
            while wanted and (entry := next(entries, None)):
                if "Value" in entry and (name := wanted.pop(entry.get("QuotaName", "").lower(), None)):
                    found[name] = Quota(name, entry.get("QuotaCode", ""), entry["Value"])
        except AwsError:
            if not found:
                raise
            break
    return found


def instance_quota_name(instance: str, spot: bool) -> str:
    return f"{instance} for {_job(spot)} usage"


def warm_pool_quota_name(instance: str) -> str:
    return f"{instance} for training warm pool usage"


def node_count_quota_names(spot: bool) -> list[str]:
    return [f"Number of instances across all {_job(spot)}s", f"Maximum number of instances per {_job(spot)}"]


def _job(spot: bool) -> str:
    return "spot training job" if spot else "training job"
