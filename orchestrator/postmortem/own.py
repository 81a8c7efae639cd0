"""What orchestrator's own agent concluded. It saw the processes, so its verdict wins over any reading of the text."""

import re
from contextlib import suppress

from orchestrator.contract.events import EVENT_PREFIX, Event
from orchestrator.contract.loglines import AGENT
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


class OwnWords:
    def __init__(self) -> None:
        self.stall: Verdict | None = None  # reported, and not yet cleared or acted on
        self.restarted: Verdict | None = None  # the last one that a restart followed
        self.warnings: dict[str, Verdict] = {}
        # By node. Words, which say less than events, go under no name.
        self._verdicts: dict[str, Verdict] = {}
        self._endings: dict[str, str] = {}

    @property
    def verdict(self) -> Verdict | None:
        """A node that lost the leader knows less than the leader did."""
        nodes = sorted(self._verdicts, key=lambda node: (not node, self._verdicts[node].cause == "node-lost"))
        return self._verdicts[nodes[0]] if nodes else None

    def ended(self, state: str) -> bool:
        return state in self._endings.values()

    def read(self, line: str) -> bool:
        """Whether the line is the agent's. A script's lines are behind a tag, so none can pass for one."""
        if EVENT_PREFIX not in line and "] " not in line:
            return False
        line = unwrap_json_line(line).rstrip()
        before, marker, after = line.partition(EVENT_PREFIX if EVENT_PREFIX in line else _AGENT_TAG)
        if _SCRIPT_TAG.search(before):
            return False
        if event := Event.from_line(marker + after[: after.rfind("}") + 1]):
            with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):  # a damaged event
                self._note(event)
        elif marker and after in _ENDINGS:
            self._endings[""] = after
        elif (text := _FAILURE_TEXT.search(line)) and (" Fix: " in line or text.start(1)):
            verdict = Verdict.from_failure_text(text[1].rstrip('",'))
            if verdict and verdict.cause in CAUSES:
                self._verdicts.setdefault("", verdict)
        return bool(marker)

    def _note(self, event: Event) -> None:
        verdict = Verdict.from_dict(event.data["verdict"]) if event.data.get("verdict") else None
        if event.kind == "started":  # again, if the platform restarted the job
            self._endings = {node: state for node, state in self._endings.items() if node not in ("", event.node)}
            self._verdicts = {node: said for node, said in self._verdicts.items() if node not in ("", event.node)}
        elif event.kind == "warning" and verdict and verdict.cause in CAUSES:
            self.warnings[verdict.cause] = verdict
        elif event.kind in ("notice", "cleared"):
            self.stall = verdict if event.data.get("suspicious") else None
        elif event.kind == "verdict" and event.data.get("restart"):
            self.restarted, self.stall = verdict, None
        elif event.kind in ("verdict", "ended") and verdict:
            self._verdicts[event.node] = verdict
        elif event.kind == "ended":
            self._endings[event.node] = str(event.data["state"])
