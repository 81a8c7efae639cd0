"""Why a job ended, and how long it waited and ran, from its description. No I/O and no clock."""

import re
from itertools import takewhile

from orchestrator.backends.base import FINAL_STATES, Description, Phase
from orchestrator.contract.relaunch import RELAUNCH_REASONS
from orchestrator.contract.verdict import Verdict
from orchestrator.job.request.fleets import is_pending_limit_kept

RELAUNCHING = "Relaunching"  # a run's phase from the end of one job to the creation of the next
# In words: why a job was relaunched, and why a run stopped.
REASONS = {
    "node-lost": "lost a node",
    "gpu-fault": "had a GPU fault",
    "capacity": "got no capacity",
    "internal-error": "met an internal error of AWS",
    "max_wait": "reached max_wait",
    "max_runtime": "reached its time limit",
}
STOP_REASONS = {
    "max_runtime": "it reached max_runtime before it had finished",
    "max_wait": "it reached max_wait before it had finished",
    "max_pending": "it got no capacity within max_pending",
    "budget": "it reached the time limit that its budget allows before it had finished",
}

_HARDWARE_REASONS = ("node-lost", "gpu-fault")
_WAITING = ("Pending", "Starting", "Interrupted", "LaunchingMLInstances", "PreparingTrainingStack")
_CLOSING = ("Stopping", "Uploading", "Stopped", "Failed", "Completed", "MaxRuntimeExceeded", "MaxWaitTimeExceeded")
_LONGEST_STOP_SECONDS = 1800  # a job that is stopped while it starts may first go on to download its inputs
# The agent writes a failure file whenever it ends by itself, so a SIGKILL without one came from outside.
_KILLED = re.compile(r"AlgorithmError:\s*, exit code: (137|-9)")


def reason_of(job: Description, verdict: Verdict | None = None, timed_out: float | None = None) -> str | None:
    """Return why the job ended, or None if it completed or goes on.

    `verdict` is the agent's, where FailureReason lacks it. `timed_out` is when a decider stopped it for `max_pending`.
    """
    if job.state == "stopped" or (job.state == "failed" and job.stop_began):
        if job.stop_reason == "max_wait" and not job.request.get("EnableManagedSpotTraining"):
            return "capacity"  # the only wait that an on-demand job has is MaxPendingTimeInSeconds
        if job.stop_reason in ("max_wait", "max_runtime"):
            return job.stop_reason
        return "capacity" if _was_stopped_for_waiting(job, timed_out) else "user"
    if job.state != "failed":
        return None
    text = job.failure_reason or ""
    if verdict := verdict or Verdict.from_failure_text(text):
        # A script can meet a quota or a lack of capacity in calls of its own.
        is_scripts = verdict.cause in RELAUNCH_REASONS and verdict.cause not in _HARDWARE_REASONS
        return "user-exception" if is_scripts else verdict.cause
    if text.startswith(("CapacityError", "InsufficientCapacityError")):
        return "capacity"
    if text.startswith("InternalServerError"):
        return "internal-error"
    if _KILLED.fullmatch(text.strip()):
        return "node-lost"
    before = _before_closing(job)
    return "gpu-fault" if before and "hardware failure" in before[-1].message else "unknown"


def waiting_since(job: Description) -> float | None:
    """Return since when the job has been without instances, or was when it began to end. None if it has them."""
    waits = list(takewhile(lambda phase: phase.name in _WAITING, reversed(_before_closing(job))))
    return waits[-1].start if waits else None


def is_stopping(job: Description) -> bool:
    return job.state not in FINAL_STATES and (
        job.stop_began or any(phase.name == "Stopping" for phase in job.phases[-1:])
    )


def has_had_instances(job: Description) -> bool:
    return any(phase.name not in _WAITING for phase in _before_closing(job))


def seconds_on_instances(job: Description, now: float) -> float:
    """Return SageMaker's own figure once it has one, and until then the time since the job first got instances."""
    if job.state in FINAL_STATES and job.training_seconds is not None:
        return job.training_seconds
    starts = [phase.start for phase in _before_closing(job) if phase.name not in _WAITING]
    return max(0, (job.ended or now) - starts[0]) if starts else 0


def _was_stopped_for_waiting(job: Description, timed_out: float | None) -> bool:
    closing = job.phases[len(_before_closing(job)) :]
    stopped = closing[0].start if closing else job.ended or 0
    if timed_out and stopped - timed_out <= _LONGEST_STOP_SECONDS:
        return True
    # A stop by SageMaker's own limit has no documented status. Under a training plan, not every wait counts.
    since = waiting_since(job)
    if since is None or not is_pending_limit_kept(job.request) or "TrainingPlanArn" in job.request["ResourceConfig"]:
        return False
    return bool(stopped - since >= job.request["StoppingCondition"]["MaxPendingTimeInSeconds"])


def _before_closing(job: Description) -> list[Phase]:
    phases = list(job.phases)
    while phases and phases[-1].name in _CLOSING:
        phases.pop()
    return phases
