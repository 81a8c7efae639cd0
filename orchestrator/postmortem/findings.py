"""Findings, and whether the job went on after each: an error that it survived is not why it failed."""

import re
from dataclasses import dataclass

from orchestrator.diagnosis.matching import mentions_recovery
from orchestrator.diagnosis.signatures import Weight
from orchestrator.postmortem.records import Origin
from orchestrator.postmortem.tracebacks import Raised

KEY_PHRASES = """
    training complete | training finished | epochs completed | train_runtime | training success | downloading input data
    using network socket
"""

_STEPS_TO_RECOVER = 3
# A script goes on from these only if it says so. Otherwise the steps that follow are other ranks'.
_FATAL = (
    *("cuda-oom", "host-oom", "device-assert", "gpu-fault", "native-crash", "shm-exhausted", "duplicate-gpu"),
    *("collective-timeout", "collective-mismatch", "unused-parameters"),
)
_STEP = re.compile(
    r"(?i)\b(?:epoch|step|global_step|iter|iteration|batch|update)s?['\"]?[ :=#\[(]{1,4}(\d{1,12})"
    r"|\b(\d{1,12})/\d{1,12} \[\d|loss['\"]?[ :=]{1,3}\d"
)
_FINISHED = re.compile(
    r"(?i)\b(?:training|job|run) (?:job |is |has |was )?(?:complete|finished|done|succe)|epochs completed"
    r"|(?:finished|completed|done) training|successfully finished|train_runtime|exits successfully"
    r"|max_(?:epochs|steps)=\d{1,12}` reached|^ ?(?:all )?(?:done|finished)[.!]?$|(?:saved|saving) (?:the )?final "
)
_PLACED = re.compile(r"Downloading - |Training - |Preparing the instances")


@dataclass
class Finding:
    """An error in a log, with the cause that it points to. Repeats from the same process only raise its count."""

    cause: str
    weight: Weight
    origin: Origin
    quote: str
    position: int  # in records, over all logs
    raised: Raised | None = None
    count: int = 1
    survived: bool = False


class RecoveryTracker:
    """Marks the findings of one launcher and its ranks as survived, once their output shows that they went on."""

    def __init__(self) -> None:
        self.last_exception: Finding | None = None
        self._open: list[Finding] = []
        self._steps = 0
        self._first_step: list[int] = []
        self._announced_recovery = self._failed = False

    def track(self, finding: Finding) -> None:
        self._open.append(finding)

    def note_error(self, finding: Finding) -> None:
        """Start counting steps anew, unless the finding is only a hint."""
        if finding.weight > Weight.HINT:
            self._steps, self._announced_recovery = 0, False
            self._failed |= finding.weight == Weight.FAILED

    def note_progress(self, text: str) -> None:
        """Read a record that is no error for signs of recovery, such as more steps or the end of training."""
        if not self._open:
            return
        self._announced_recovery = self._announced_recovery or mentions_recovery(text)
        # Buffered steps can follow a failure, and a launcher may report success all the same. Both together cannot.
        if says_finished(text) and (self._steps or not self._failed):
            self._failed = False
            self._resolve([finding for finding in self._open if self._steps or not finding.raised])
        elif _PLACED.search(text):
            self._resolve([finding for finding in self._open if finding.cause == "capacity"])
        elif "Using network Socket" in text:  # NCCL does without the fabric
            self._resolve([finding for finding in self._open if _is_fabric_notice(finding)])
        elif counters := _STEP.findall(text):
            number = [int(named or bar or 0) for named, bar in counters]
            self._steps, self._first_step = self._steps + 1, self._first_step if self._steps else number
            # Falling numbers mean that the log was pasted newest line first.
            if self._steps % _STEPS_TO_RECOVER == 0 and self._first_step <= number and not self._failed:
                self._resolve([finding for finding in self._open if self._announced_recovery or not _is_fatal(finding)])

    def _resolve(self, survived: list[Finding]) -> None:
        for finding in survived:
            finding.survived = True
        self._open = [finding for finding in self._open if not finding.survived]


def says_finished(text: str) -> bool:
    return bool(_FINISHED.search(text))


def _is_fabric_notice(finding: Finding) -> bool:
    return finding.cause == "efa-failure" and finding.weight < Weight.PROOF


def _is_fatal(finding: Finding) -> bool:
    return finding.weight > Weight.HINT and finding.cause in _FATAL
