"""A run's status: the backend's state, explained by the run's events, or by FailureReason where there are none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from orchestrator.backends.base import FINAL_STATES, Description, Phase, State
from orchestrator.contract.state import RunState
from orchestrator.contract.state.checkpoint import Checkpoint
from orchestrator.contract.state.node import Attempt
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.runs.jobs import RunJobs
from orchestrator.runs.safety import safety_warnings

EXIT_CODES = {"failed": 100, "stopped": 103}
_REASON_LIMIT = 2000
_INTERRUPTIONS = ("Interrupted", "Restarting")
_STARTS = ("Pending", "Starting")
_INTERNAL_ERROR_ADVICE = "SageMaker gives no cause. Go on with `orchestrator resume RUN`, or submit the job again."


@dataclass(frozen=True)
class Status:
    """What `status` shows of a run. docs/cli.md lists the fields."""

    name: str
    on: str
    state: State
    attempts: int
    stop_reason: str | None
    verdict: Verdict | None
    warnings: list[Verdict]  # with the notice, while there is one
    notice: Verdict | None  # ranks are waiting now
    history: list[Attempt]
    phase: str | None
    notes: list[str]
    description: Description
    checkpoint: Checkpoint | None = None  # the newest

    @property
    def exit_code(self) -> int:
        """The exit code of a verb that waited for the run."""
        return EXIT_CODES.get(self.state, 0)

    def to_dict(self) -> dict[str, Any]:
        return {
            **listing_entry(self.description, self.on),
            "attempts": self.attempts,
            "stop_reason": self.stop_reason,
            "verdict": self.verdict.to_dict() if self.verdict else None,
            "warnings": [warning.to_dict() for warning in self.warnings],
            "history": [attempt.to_dict() for attempt in self.history],
            "checkpoint": self.checkpoint.to_dict() if self.checkpoint else None,
            "phase": self.phase,
            "notes": self.notes,
        }


def listing_entry(description: Description, on: str) -> dict[str, Any]:
    """Return the JSON that `list` gives for a run."""
    name, state = description.name, description.state
    return {"name": name, "state": state, "on": on, "created": description.created, "ended": description.ended}


def unread_log_note(error: Exception) -> str:
    return f"the log could not be read, so attempts and warnings are missing: {error}"


def retries_of(description: Description) -> list[Phase]:
    """Return the phases in which SageMaker started the job again after its own error, its only sign of that."""
    steps = pairwise(description.phases)
    return [then for one, then in steps if one.name in ("Training", "Uploading") and then.name in _STARTS]


def is_internal_error(reason: str | None) -> bool:
    return (reason or "").startswith("InternalServerError")


def current_status(jobs: RunJobs, description: Description, state: RunState, notes: Sequence[str] = ()) -> Status:
    """Return the status with the warnings that need the checkpoint store."""
    return status_of(description, jobs.on, state, safety_warnings(jobs, description, state), notes)


def status_of(
    description: Description, on: str, run_state: RunState, warnings: Sequence[Verdict] = (), notes: Sequence[str] = ()
) -> Status:
    """Combine a description and the events into a status, without I/O."""
    state, over = description.state, description.state in FINAL_STATES
    verdict = run_state.verdict if state in ("running", "failed") else None
    if state == "failed" and verdict is None:
        verdict = _verdict_of_reason(description.failure_reason)
    if verdict:
        verdict = blame_checkpoint_sync(description, verdict)
    attempts = run_state.attempts
    if attempts and attempts[-1].outcome == "running" and state in ("completed", "failed", "stopped"):
        attempts[-1] = replace(attempts[-1], outcome=state, verdict=verdict)
    notice = None if over else run_state.notice
    platform_phase = description.phases[-1].name if description.phases else None
    if retries := len(retries_of(description)):
        times = "once" if retries == 1 else f"{retries} times"
        notes = [f"SageMaker started the job again {times}, as it does after an InternalServerError of its own", *notes]
    return Status(
        name=description.name,
        on=on,
        state=state,
        attempts=max(len(attempts), 1 + retries + sum(phase.name in _INTERRUPTIONS for phase in description.phases)),
        stop_reason=description.stop_reason,
        verdict=verdict,
        warnings=[*run_state.warnings, *warnings, *([notice] if notice else [])],
        notice=notice,
        history=attempts,
        phase=None if over else (run_state.phase if platform_phase == "Training" else None) or platform_phase,
        notes=[*description.warnings, *notes],
        description=description,
        checkpoint=_located(run_state.checkpoint, description.checkpoint_location),
    )


def blame_checkpoint_sync(description: Description, verdict: Verdict) -> Verdict:
    """Blame SageMaker's sync for a failure with no cause of its own, if the job shows that sync's one sign."""
    reason, phases = description.failure_reason or "", [phase.name for phase in description.phases]
    is_synced = "CheckpointConfig" in description.request
    never_uploaded = [name for name in phases if name != "Failed"][-1:] == ["Training"]
    if not (is_synced and never_uploaded and is_internal_error(reason)):
        return verdict
    if verdict.cause not in ("unknown", "none", "node-lost"):
        return verdict
    from orchestrator.diagnosis.causes import CAUSES  # its signatures take a while to compile

    summary = (
        "SageMaker failed the job with InternalServerError in mid-training, as its checkpoint sync has been seen to"
    )
    evidence = [shorten(reason, _REASON_LIMIT), "Training went to Failed with no Uploading between"]
    return Verdict(
        "checkpoint-sync", f"{summary} do on large saves", evidence=evidence, advice=CAUSES["checkpoint-sync"].advice
    )


def _located(checkpoint: Checkpoint | None, location: str | None) -> Checkpoint | None:
    if not checkpoint:
        return None
    return replace(checkpoint, location=location, last_uploaded=_located(checkpoint.last_uploaded, location))


def _verdict_of_reason(reason: str | None) -> Verdict:
    if ours := Verdict.from_failure_text(reason or ""):
        return ours
    from orchestrator.diagnosis.causes import CAUSES, recognise  # its signatures take a while to compile

    summary = shorten(reason or "the job failed, and no reason was recorded", _REASON_LIMIT)
    if known := recognise([summary]):
        return Verdict(known[0], summary, advice=CAUSES[known[0]].advice)
    return Verdict("unknown", summary, advice=_INTERNAL_ERROR_ADVICE if is_internal_error(reason) else "")
