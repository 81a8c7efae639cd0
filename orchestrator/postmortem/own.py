"""Reads the verdicts of orchestrator's own agent. It saw the processes, so they win over any reading of the text."""

import re

from orchestrator.contract.events import EVENT_PREFIX, Event
from orchestrator.contract.loglines import AGENT
from orchestrator.contract.state import RunState
from orchestrator.contract.state.payloads import StartedEvent, WarningEvent, has_damaged_verdict
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.postmortem.exports import unwrap_json_line

KEY_PHRASES = """
    @orchestrator * kind * verdict | @orchestrator * kind * started | @orchestrator * kind * ended | ] * fix:
    @orchestrator * kind * cleared | [orchestrator] failed | [orchestrator] completed | [orchestrator] stopped
"""

_AGENT_TAG = f"[{AGENT}] "
_ENDINGS = ("completed", "failed", "stopped")
_SCRIPT_TAG = re.compile(r"\[(?:rank \d{1,9}|requirements|prepare|finalize)\] ")
_FAILURE_TEXT = re.compile(r"(?:^|AlgorithmError: |\[orchestrator\] failed: )(\[[a-z0-9-]{3,40}\] .+)")


class AgentVerdicts:
    """The agent's verdicts in a log of any length: from its events, or else from its lines of text."""

    def __init__(self) -> None:
        self.warnings: dict[str, Verdict] = {}  # the last of each cause
        self._state = RunState(keep_history=False)
        self._text_verdict: Verdict | None = None
        self._text_ending: str | None = None

    @property
    def stall(self) -> Verdict | None:
        return self._state.suspected_hang

    @property
    def restarted(self) -> Verdict | None:
        return self._state.restarted_after

    @property
    def verdict(self) -> Verdict | None:
        """The verdict that ended the job. A node that lost the leader knows less than the leader did."""
        verdicts = self._state.final_verdicts.values()
        return min(verdicts, key=lambda verdict: verdict.cause == "node-lost", default=self._text_verdict)

    def ended(self, state: str) -> bool:
        return state in (self._text_ending, *self._state.endings.values())

    def read(self, line: str) -> bool:
        """Read one line, and return True if it is the agent's. A script's are behind a tag, so none can pass."""
        if EVENT_PREFIX not in line and "] " not in line:
            return False
        line = unwrap_json_line(line).rstrip()
        before, marker, after = line.partition(EVENT_PREFIX if EVENT_PREFIX in line else _AGENT_TAG)
        if _SCRIPT_TAG.search(before):
            return False
        if event := Event.from_line(marker + after[: after.rfind("}") + 1]):
            if not has_damaged_verdict(event):
                self._apply(event)
        elif marker and after in _ENDINGS:
            self._text_ending = after
        elif (text := _FAILURE_TEXT.search(line)) and (" Fix: " in line or text.start(1)):
            verdict = Verdict.from_failure_text(text[1].rstrip('",'))
            if verdict and verdict.cause in CAUSES:
                self._text_verdict = self._text_verdict or verdict
        return bool(marker)

    def _apply(self, event: Event) -> None:
        match self._state.apply(event):
            case StartedEvent():  # the platform may have restarted the job
                self._text_verdict = self._text_ending = None
            case WarningEvent(verdict=Verdict() as verdict) if verdict.cause in CAUSES:
                self.warnings[verdict.cause] = verdict
