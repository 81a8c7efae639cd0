"""Whether to restart after a verdict."""

from dataclasses import dataclass

from orchestrator.contract.durations import format_duration
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import CAUSES

MOST_WORK_TO_REDO = 600.0
MOST_EQUAL_FAILURES = 10


@dataclass(frozen=True)
class Decision:
    restart: bool
    reason: str


@dataclass(frozen=True)
class CheckpointProgress:
    """What a failed attempt did about checkpoints."""

    new_checkpoint: bool  # it committed a later one than it had read, or the first
    any_checkpoint: bool = True
    ignored: bool = False  # it never opened the one that it was given
    read: bool = False  # it is known to have opened it


class RestartPolicy:
    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._failures = 0  # in a row, without a new checkpoint
        self._equal_failures = 0
        self._last: tuple[str, str] | None = None

    def is_repeat(self, verdict: Verdict, line: str) -> bool:
        return (verdict.cause, line) == self._last

    def decide(self, verdict: Verdict, line: str, progress: CheckpointProgress, worked: float) -> Decision:
        """`line` is where in the user's code the attempt failed."""
        new_checkpoint, any_checkpoint = progress.new_checkpoint, progress.any_checkpoint
        self._failures = 1 if new_checkpoint else self._failures + 1
        # Only a script that is known to resume may fail in one place again and again, and then not quickly.
        gets_on = progress.read and new_checkpoint and worked >= MOST_WORK_TO_REDO
        self._equal_failures = self._equal_failures + 1 if self.is_repeat(verdict, line) and not gets_on else 1
        self._last = verdict.cause, line

        helps = CAUSES[verdict.cause].restart
        if verdict.cause == "gpu-fault":
            return Decision(False, "SageMaker repairs a faulty GPU only after the job has failed")
        if helps == "no":
            return Decision(False, f"a restart on the same instances cannot cure {verdict.cause}")
        if self._restarts == 0:
            return Decision(False, "restarts is 0")
        if progress.ignored and (helps == "with-progress" or worked > MOST_WORK_TO_REDO):
            return Decision(False, "the script did not read its checkpoint, so it would do the same work again")
        if helps == "with-progress" and not new_checkpoint:
            return Decision(False, "the attempt wrote no new checkpoint, so the same error would come again")
        if self._failures > self._restarts:
            return Decision(False, f"{self._failures} failures in a row, and restarts is {self._restarts}")
        if self._equal_failures >= MOST_EQUAL_FAILURES:
            return Decision(False, f"the same failure came {self._equal_failures} times in a row")
        if not any_checkpoint and worked > MOST_WORK_TO_REDO:
            return Decision(False, f"there is no checkpoint, so {format_duration(worked)} of work would be done again")
        if new_checkpoint:
            return Decision(True, "the attempt wrote a new checkpoint")
        return Decision(True, f"{verdict.cause} may pass; this is restart {self._failures} of {self._restarts}")
