"""Creating, describing, listing, stopping and deleting SageMaker training jobs."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.aws.clients import Aws, retrying
from orchestrator.aws.errors import AwsError
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.contract.relaunch import NONCE_VARIABLE

_NOT_FOUND_WORDS = ("not found", "could not find", "does not exist", "failed to satisfy constraint")
_LONGEST_POOL_SECONDS = 21_600


def create_job(aws: Aws, request: dict[str, Any]) -> None:
    """Create exactly one job.

    The call has no idempotency token, so a retry may be refused because of the job that its own first try made: for
    its name, or for the quota that it uses. A nonce among the job's variables tells that job from someone else's.
    """
    name, may_exist = request["TrainingJobName"], False
    try:
        for attempt in retrying():
            with attempt:
                try:
                    aws.client("sagemaker").once("create_training_job", **request)
                except AwsError as error:
                    may_exist |= error.refusal is None
                    raise
    except AwsError as error:
        if error.kind in ("credentials", "denied") and not may_exist:
            raise
        variables = _variables_after(error, aws, name)
        if variables.get(NONCE_VARIABLE) == request["Environment"][NONCE_VARIABLE]:
            return
        if error.code == "ResourceInUse":
            raise UsageError(
                f"a training job named {name} already exists in {aws.region}; choose another --name, or leave it out"
            ) from error
        if "s3:ListBucket" in error.detail:  # the caller's own check of the inputs says nothing of the role's rights
            fix = "`orchestrator setup --data-bucket NAME...` names all the buckets that the stack's role may read"
            raise OrchestratorError(f"{error}; {fix}") from error
        if may_exist:  # even after a plain refusal, as a new job need not show at once
            raise _unknown_outcome(name, error) from error
        raise


def describe_job(aws: Aws, name: str) -> dict[str, Any]:
    if name:
        try:
            return dict(aws.client("sagemaker").describe_training_job(TrainingJobName=name))
        except AwsError as error:
            if not _is_not_found(error):
                raise
    raise NoSuchRunError(
        f"there is no run named {name!r} in {aws.region}; see `orchestrator list`, or give its --region"
    )


def list_jobs(aws: Aws, since: float = 0, containing: str = "") -> Iterator[dict[str, Any]]:
    """Yield the summaries of the region's jobs, newest first."""
    query = {"SortBy": "CreationTime", "SortOrder": "Descending", "MaxResults": 100}
    query |= {"CreationTimeAfter": int(since)} if since > 0 else {}
    query |= {"NameContains": containing} if containing else {}
    return aws.client("sagemaker").items("list_training_jobs", "TrainingJobSummaries", **query)


def search_jobs(aws: Aws, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the descriptions of these jobs, a hundred for each call. Search lags, so one may be missing or stale."""
    for start in range(0, len(names), 100):
        batch = names[start : start + 100]
        # A filter's value holds 1,024 characters.
        values = [",".join(batch[index : index + 16]) for index in range(0, len(batch), 16)]
        filters = [{"Name": "TrainingJobName", "Operator": "In", "Value": value} for value in values]
        query = {"Resource": "TrainingJob", "SearchExpression": {"Filters": filters, "Operator": "Or"}}
        results = aws.client("sagemaker").items("search", "Results", MaxResults=100, **query)
        yield from (result["TrainingJob"] for result in results)


def delete_job(aws: Aws, name: str) -> None:
    try:
        aws.client("sagemaker").delete_training_job(TrainingJobName=name)
    except AwsError as error:
        if not _is_not_found(error):
            raise


def stop_job(aws: Aws, name: str) -> None:
    try:
        aws.client("sagemaker").stop_training_job(TrainingJobName=name)
    except AwsError:
        if describe_job(aws, name)["TrainingJobStatus"] == "InProgress":  # else it ended meanwhile
            raise


def describe_plan(aws: Aws, name: str) -> dict[str, Any] | None:
    """Describe a training plan, or return None if there is none of this name."""
    try:
        return dict(aws.client("sagemaker").describe_training_plan(TrainingPlanName=name))
    except AwsError as error:
        if _is_not_found(error):
            return None
        raise


def jobs_with_idle_pools(aws: Aws) -> list[str]:
    # SageMaker filters by status after it has made a page, so only the time keeps this from paging through every job.
    query = {"WarmPoolStatusEquals": "Available", "LastModifiedTimeAfter": int(time.time()) - _LONGEST_POOL_SECONDS}
    jobs = aws.client("sagemaker").items("list_training_jobs", "TrainingJobSummaries", MaxResults=100, **query)
    return [job["TrainingJobName"] for job in jobs]


def release_pool(aws: Aws, name: str) -> None:
    aws.client("sagemaker").update_training_job(TrainingJobName=name, ResourceConfig={"KeepAlivePeriodInSeconds": 0})


def _variables_after(refusal: AwsError, aws: Aws, name: str) -> dict[str, str]:
    """Return the environment variables of the job of this name, or nothing if there is no such job."""
    must_exist = refusal.code == "ResourceInUse"
    try:
        for attempt in retrying():
            with attempt:
                try:
                    job = aws.client("sagemaker").once("describe_training_job", TrainingJobName=name)
                except AwsError as error:
                    if must_exist and _is_not_found(error):
                        raise AwsError("the name is taken, but no such job shows yet", "unavailable") from error
                    raise
    except AwsError as error:
        if must_exist:
            raise _unknown_outcome(name, error) from error
        return {}
    return dict(job.get("Environment", {}))


def _unknown_outcome(name: str, error: AwsError) -> OrchestratorError:
    unknown = OrchestratorError(
        f"{name} may have been created and be billing, so look at `orchestrator status {name}` before you submit "
        f"again: {error}"
    )
    unknown.refusal = None
    return unknown


def _is_not_found(error: AwsError) -> bool:
    if error.code == "ValidationException":
        return any(words in error.detail.lower() for words in _NOT_FOUND_WORDS)
    return error.code.startswith("ResourceNotFound")
