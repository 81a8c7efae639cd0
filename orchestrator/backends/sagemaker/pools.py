"""Keeping a new job off the instances that an earlier one failed on. A warm pool outlives such a failure."""

import time
from typing import Any

from orchestrator.aws import training
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.backends import notes
from orchestrator.backends.sagemaker.description import release_command
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, run_of, variable_of
from orchestrator.contract.verdict import Verdict
from orchestrator.job.request.fleets import fleet_choices, fleet_of
from orchestrator.job.request.submission import Submission

MACHINE_CAUSES = ("gpu-fault", "node-lost", "nodes-differ", "p2p-failure", "efa-failure")
POLL_SECONDS = 2.0
_POLLS = 15


def release_faulty_pools(aws: Aws, submission: Submission, progress: Progress) -> None:
    """Release the user's own warm pools that a failure was blamed on, if this job could be given them.

    What cannot be checked or released is a warning.
    """
    try:
        names = training.jobs_with_idle_pools(aws)
    except AwsError as error:
        if submission.request["ResourceConfig"].get("KeepAlivePeriodInSeconds"):  # else it is unlikely to get a pool
            progress(f"warning: idle warm pools could not be checked for faulty instances: {error.brief}", 0, None)
        return
    for name in names:
        # A team shares the stack's role, and a colleague may be holding scarce instances, or a cache on their disks.
        is_own = _is_own(name, submission, aws)
        try:
            job = training.describe_job(aws, name)
        except OrchestratorError as error:
            if is_own:
                progress(f"warning: the warm pool of {name} could not be checked: {error}", 0, None)
            continue
        if manifest := variable_of(job, MANIFEST_VARIABLE):
            is_own = _is_own(run_of(manifest), submission, aws)
        verdict = Verdict.from_failure_text(job.get("FailureReason", ""))
        if not (verdict and _blames_a_machine(verdict) and _could_reuse(submission.request, job)):
            continue
        if is_own:
            progress(f"releasing the warm pool of {name}, which failed with {verdict.cause}", 0, None)
            problem = release_pool(aws, name)
        else:
            problem = f"it was not submitted from here, so its warm pool is left; `{release_command(name)}` ends it"
        if problem:
            progress(f"warning: this job may get the instances that {name} failed on: {problem}", 0, None)


def _is_own(run: str, submission: Submission, aws: Aws) -> bool:
    return run == submission.resumes or notes.region_of(run) == aws.region


def _blames_a_machine(verdict: Verdict) -> bool:
    """Return whether an instance is at fault. A timeout that names nodes and no rank is the agent's network test."""
    is_failed_test = verdict.cause == "collective-timeout" and bool(verdict.nodes) and not verdict.ranks
    return is_failed_test or verdict.cause in MACHINE_CAUSES


def _could_reuse(request: dict[str, Any], job: dict[str, Any]) -> bool:
    is_alike = fleet_of(job["ResourceConfig"]) in fleet_choices(request["ResourceConfig"])
    return is_alike and job.get("RoleArn") == request["RoleArn"] and not request.get("EnableManagedSpotTraining")


def release_pool(aws: Aws, name: str) -> str | None:
    """End the job's warm pool, and return None, or why it may still be there."""
    try:
        is_released = False
        for _ in range(_POLLS + 1):
            status = training.describe_job(aws, name).get("WarmPoolStatus", {}).get("Status")
            if status not in ("Available", "InUse"):  # the status of a job that has just ended may lag
                return None
            if status == "Available" and not is_released:
                training.release_pool(aws, name)
                is_released = True
            else:
                time.sleep(POLL_SECONDS)
    except AwsError as error:
        return error.brief
    return "SageMaker has not ended its pool yet"
