"""A handle on one run, on any backend. It holds no state: every answer comes from the backend."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.backends.base import (
    FINAL_STATES,
    OUTAGE_SECONDS,
    Backend,
    Description,
    LogDeniedError,
    LogLine,
    Phase,
)
from orchestrator.contract.checkpoints import may_hold_checkpoint
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.events import EVENT_PREFIX, Event
from orchestrator.contract.loglines import rank_source, tag_line
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.contract.state import RunState
from orchestrator.contract.verdict import Verdict
from orchestrator.runs import lines, safety
from orchestrator.runs.status import Status, status_of, unread_log_note

if TYPE_CHECKING:
    from orchestrator.runs.report.model import Report

_SAFETY_SECONDS = 60


class Run:
    def __init__(self, name: str, on: str, backend: Backend) -> None:
        self.name = name
        self.on = on
        self.backend = backend
        self._poll_seconds = 2.0 if on == "sagemaker" else 0.1

    def __repr__(self) -> str:
        return f"Run({self.name!r}, on={self.on!r})"

    def describe(self) -> Description:
        """The backend's own account, without reading any log."""
        return self.backend.describe(self.name)

    def events(self) -> Iterator[Event]:
        for line in self.backend.logs(self.name, containing=(EVENT_PREFIX,)):
            if line and (event := Event.from_line(line.text)):
                yield event

    def status(self, events: Iterable[Event] | None = None) -> Status:
        """A caller that has read the run's events can pass them, and the log is not read again."""
        return self._status(self.describe(), events)

    def wait(self, timeout: float | None = None) -> Status:
        """Returns once the run has ended, however it ended. Raises TimeoutError, and the run goes on."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (description := self._describe_patiently(deadline)).state not in FINAL_STATES:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.name} is still {description.state}")
            time.sleep(self._poll_seconds)
        return self._status(description)

    def follow(self) -> Iterator[Phase | LogLine | Event | Verdict]:
        """Until the run ends: the platform's phases, log lines, events, and this client's own warnings."""
        shown: set[Phase] = set()
        try:
            yield from self._follow_log(shown)
        except LogDeniedError as error:
            yield Verdict("access-denied", f"following {self.name} without its log: {error}")
            while (description := self._describe_patiently()).state not in FINAL_STATES:
                yield from _unseen(description.phases, shown)
                time.sleep(self._poll_seconds)
        yield from _unseen(self._describe_patiently().phases, shown)

    def logs(
        self,
        *,
        node: str | None = None,
        rank: int | None = None,
        tail: int | None = None,
        follow: bool = False,
        events: bool = False,
    ) -> Iterator[LogLine]:
        """In order for each node. `events` adds the lines that are meant for programs."""
        return filter(None, self._lines(node, rank, tail, follow, events))

    def save_logs(
        self,
        folder: str | PathLike[str],
        *,
        node: str | None = None,
        rank: int | None = None,
        tail: int | None = None,
        follow: bool = False,
    ) -> dict[str, int]:
        """Writes `algo-N.log`, events included. Returns the number of lines by node."""
        return lines.save(self._lines(node, rank, tail, follow, events=True), Path(folder))

    def stop(self) -> None:
        """Returns at once; the script has 100 s to save. Does nothing to a run that has ended."""
        self.backend.stop(self.name)

    def download(
        self, folder: str | PathLike[str], progress: Progress = no_progress, *, checkpoint: bool = False
    ) -> list[str]:
        """Fills `model/` and `output/algo-N/`. Returns notes, such as why there is no model.

        With `checkpoint`, it fills `checkpoint/` with the newest committed one instead, also while the run goes on.
        """
        if checkpoint:
            from orchestrator.runs.checkpoints.download import download_checkpoint

            return download_checkpoint(self, Path(folder), progress).notes
        if Path(folder).exists() and not Path(folder).is_dir():
            raise UsageError(f"{folder} is a file; name a folder")
        return self.backend.download(self.name, Path(folder), progress)

    def diagnose(self) -> Verdict:
        """The cause of a failure, from the events or else from the text of the logs."""
        from orchestrator.runs.diagnosis import diagnose_run

        return diagnose_run(self)

    def report(self) -> "Report":
        """Where the time and money went."""
        from orchestrator.runs.report import report_of

        return report_of(self)

    def can_resume(self) -> bool:
        is_unfinished = self.describe().state in ("stopped", "failed")
        return is_unfinished and may_hold_checkpoint(self.backend.checkpoints(self.name))

    def resume(
        self,
        overrides: Iterable[str] | Mapping[str, Any] = (),
        *,
        name: str | None = None,
        detach: bool = False,
        progress: Progress = no_progress,
    ) -> "Run":
        """Starts a new run from a copy of this one's checkpoints, with the same code and image."""
        from orchestrator.runs.launch import Launch

        return Launch.resuming(self, overrides, name=name).go(progress, detach=detach)

    def _status(self, description: Description, events: Iterable[Event] | None = None) -> Status:
        notes = []
        try:
            state = RunState.of(self.events() if events is None else events)
        except OrchestratorError as error:
            state, notes = RunState(), [unread_log_note(error)]
        return self.status_from(description, state, notes)

    def status_from(self, description: Description, state: RunState, notes: Sequence[str] = ()) -> Status:
        return status_of(description, self.on, state, self._safety_warnings(description, state), notes)

    def _describe_patiently(self, deadline: float = math.inf) -> Description:
        """Outlasts an outage of the network or of the backend."""
        began = time.monotonic()
        while True:
            try:
                return self.describe()
            except OrchestratorError as error:
                if not error.transient or time.monotonic() - began > OUTAGE_SECONDS:
                    raise
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the state of {self.name} is not known: {error}") from error
            time.sleep(self._poll_seconds)

    def _follow_log(self, shown: set[Phase]) -> Iterator[Phase | LogLine | Event | Verdict]:
        state = RunState()
        warned: set[str] = set()
        description = self._describe_patiently()
        describe_at, check_at = time.monotonic() + self._poll_seconds, 0.0
        for line in self.backend.logs(self.name, follow=True):
            if (now := time.monotonic()) >= describe_at:
                describe_at = now + self._poll_seconds
                with suppress(OrchestratorError):  # an error that lasts ends the log as well
                    description = self.describe()
            yield from _unseen(description.phases, shown, until=line.time if line else math.inf)
            if line and (event := Event.from_line(line.text)):
                state.apply(event)
                yield event
            elif line:
                yield line
            elif now >= check_at:  # only when caught up, or the last checkpoint might be still unread
                check_at = now + _SAFETY_SECONDS
                warnings = self._safety_warnings(description, state)
                yield from (warning for warning in warnings if warning.cause not in warned)
                warned = {warning.cause for warning in warnings}

    def _lines(self, node: str | None, rank: int | None, tail: int | None, follow: bool, events: bool) -> lines.Lines:
        containing = () if rank is None else (tag_line(rank_source(rank), "").strip(),)
        node = self._known_node(node) if node else None
        wanted = None if tail is None else lines.tail_of(tail, rank, events)
        log = self.backend.logs(self.name, node=node, follow=follow, containing=containing, tail=wanted)
        chosen = lines.choose(log, rank, events)
        return chosen if tail is None else lines.last(chosen, tail)

    def _known_node(self, node: str) -> str:
        node, count = f"algo-{node}" if node.isdigit() else node, self.describe().nodes
        if count and node not in (f"algo-{number}" for number in range(1, count + 1)):
            known = f"its nodes are algo-1 to algo-{count}" if count > 1 else "its only node is algo-1"
            raise UsageError(f"{self.name} has no node {node}; {known}")
        return node

    def _safety_warnings(self, description: Description, state: RunState) -> list[Verdict]:
        now = description.ended or time.time()
        suspected = safety.unsaved_work(description, state, {}, now) or safety.overdue_checkpoints(state, now)
        if description.state == "completed" or not suspected:
            return []
        try:
            stored = self.backend.checkpoints(self.name)
        except OrchestratorError:  # not being allowed to look says nothing of the sync
            found = [safety.unsaved_work(description, state, {}, now) if state.attempts else None]
        else:
            found = [safety.unsaved_work(description, state, stored, now)]
            if description.checkpoint_location:  # else the job asked for them to stay on the nodes
                found.append(safety.unsynced_checkpoints(state, stored, now))
        return [warning for warning in found if warning]


def _unseen(phases: list[Phase], shown: set[Phase], until: float = math.inf) -> list[Phase]:
    """A phase counts as new again when SageMaker rewrites its message."""
    unseen = [phase for phase in phases if phase.start <= until and phase not in shown]
    shown.update(unseen)
    return unseen
