"""Where a run's time and money went, rebuilt from its description and its log."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.backends.base import FINAL_STATES
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.events import EVENT_PREFIX
from orchestrator.contract.state.payloads import CheckpointEvent, TypedEvent
from orchestrator.runs.report.account import account_of
from orchestrator.runs.report.model import Report
from orchestrator.runs.report.recording import RANK_0_TAG, Recording
from orchestrator.runs.report.timeline import timelines
from orchestrator.runs.status import unread_log_note

if TYPE_CHECKING:
    from orchestrator.runs.run import Run

__all__ = ["Report", "live_reports", "report_of"]


def report_of(run: "Run", *, brief: bool = False) -> Report:
    """A brief one reads only the events and rank 0's lines, which is much quicker on SageMaker."""
    description = run.describe()
    recording = Recording(description.request)
    try:
        for line in filter(None, run.backend.logs(run.name, containing=_wanted(recording) if brief else ())):
            recording.add(line)
    except OrchestratorError as error:
        recording.notes.append(unread_log_note(error))
    report = _assemble(run, recording, run.backend.hourly_price(description))
    # Without a verdict from our agent, the log says more than a FailureReason, which is often a victim's error.
    if not brief and report.status.state == "failed" and not recording.state.verdict:
        from orchestrator.runs.diagnosis import diagnose_run

        if (verdict := diagnose_run(run)).cause not in ("unknown", "none"):
            return replace(report, status=replace(report.status, verdict=verdict))
    return report


def live_reports(run: "Run", seconds_apart: float) -> Iterator[Report]:
    """Brief reports until the run ends, from one reading of its log. The last is of the ended run."""
    description = run.describe()
    recording, price = Recording(description.request), run.backend.hourly_price(description)
    due = 0.0
    for line in run.backend.logs(run.name, follow=True, containing=_wanted(recording)):
        if line:
            recording.add(line)
        elif time.monotonic() >= due:
            due = time.monotonic() + seconds_apart
            try:
                yield _assemble(run, recording, price)
            except OrchestratorError:
                continue  # an error that lasts ends the log as well
    yield _assemble(run, recording, price)


def _wanted(recording: Recording) -> tuple[str, ...]:
    return (EVENT_PREFIX, RANK_0_TAG) if recording.metrics else (EVENT_PREFIX,)


def _assemble(run: "Run", recording: Recording, dollars_per_hour: float | None) -> Report:
    state = recording.state
    status = run.status_from(run.describe(), state)
    description = status.description
    # A failed job's end is when SageMaker noticed, and a clock may be behind, so the last event counts too.
    known = [description.created, *(phase.start for phase in description.phases)]
    known += [event.time for event in state.events(TypedEvent)]
    end = max(description.ended or 0 if status.state in FINAL_STATES else time.time(), *known)
    timeline = timelines(description, state, status.history, end)
    return Report(
        status=replace(status, notes=[*status.notes, *recording.notes]),
        start=description.created,
        end=end,
        timeline=timeline,
        account=account_of(description, timeline, dollars_per_hour),
        metrics=recording.metrics,
        nodes={node: recording.nodes[node] for node in timeline},
        checkpoints=[event.time for event in state.events(CheckpointEvent)],
    )
