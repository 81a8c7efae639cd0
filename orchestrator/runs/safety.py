"""Warnings that an interruption would cost a run its work. Only `safety_warnings` does I/O or reads the clock."""

import time
from collections.abc import Mapping

from orchestrator.backends.base import Description
from orchestrator.contract.checkpoints import WHOLE_FOLDER, manifest_keys
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import STATE_FOLDER
from orchestrator.contract.names import name_some
from orchestrator.contract.state import RunState
from orchestrator.contract.state.payloads import CheckpointEvent, UploadedEvent
from orchestrator.contract.verdict import Verdict
from orchestrator.runs.jobs import RunJobs

UNSAVED_SECONDS = 1800
SYNC_SECONDS = 300
_CLOCK_SLACK_SECONDS = 60  # a file can reach the store before its event is written


def safety_warnings(jobs: RunJobs, description: Description, state: RunState) -> list[Verdict]:
    """Return the warnings that hold now. The store is listed only if the events give cause for one."""
    now = description.ended or time.time()
    suspected = unsaved_work(description, state, {}, now) or overdue_checkpoints(state, now)
    if description.state == "completed" or not suspected:
        return []
    try:
        stored = jobs.checkpoints()
    except OrchestratorError:  # not being allowed to list the store says nothing of the sync
        found = [unsaved_work(description, state, {}, now) if state.attempts else None]
    else:
        found = [unsaved_work(description, state, stored, now)]
        if description.checkpoint_location:  # else the job asked for them to stay on the nodes
            found.append(unsynced_checkpoints(state, stored, now))
    return [warning for warning in found if warning]


def unsaved_work(description: Description, state: RunState, stored: Mapping[str, float], now: float) -> Verdict | None:
    """Warn of a spot job that has trained for long since its last checkpoint. Without events, `stored` is used."""
    is_spot = description.request.get("EnableManagedSpotTraining")
    if not is_spot or description.state != "running" or state.phase not in (None, "training"):
        return None
    starts = [phase.start for phase in description.phases if phase.name == "Training"]
    attempts = state.attempts
    starts += [attempt.trained_from for attempt in attempts if attempt.trained_from]
    saves = [event.time for event in state.events(CheckpointEvent)] if attempts else list(stored.values())
    if not starts or now - max(starts + saves) < UNSAVED_SECONDS:
        return None
    unsaved = format_duration(now - max(starts + saves))
    return Verdict(
        "no-checkpoint",
        f"this spot job has trained for {unsaved} with no {'new ' if saves else ''}checkpoint, "
        "and an interruption would lose that work",
        advice="Save a checkpoint in ${checkpoint_dir} every few minutes, and prove it with `orchestrator drill`.",
    )


def overdue_checkpoints(state: RunState, now: float) -> list[CheckpointEvent]:
    """Return each node's newest checkpoint that has had time to reach the store, unless an event says that it did."""
    due = {event.node: event for event in state.events_by_time(CheckpointEvent) if event.time < now - SYNC_SECONDS}
    uploads = state.events(UploadedEvent)
    return [event for event in due.values() if not any(_covers(upload, event) for upload in uploads)]


def unsynced_checkpoints(state: RunState, stored: Mapping[str, float], now: float) -> Verdict | None:
    """Warn of nodes of which neither the overdue checkpoint nor a later one is stored. Scripts delete older ones."""
    times = dict(stored)
    for name, moment in stored.items():
        if not name.startswith(f"{STATE_FOLDER}/"):
            times[WHOLE_FOLDER] = max(moment, times.get(WHOLE_FOLDER, moment))
        while name := name.rpartition("/")[0]:
            times[name] = max(moment, times.get(name, moment))
    last_manifest = max((stored[key] for key in manifest_keys(stored)), default=None)
    overdue = {event.node: event for event in overdue_checkpoints(state, now)}
    for event in state.events_by_time(CheckpointEvent):
        due = overdue.get(event.node)
        arrived = last_manifest or times.get(event.name)
        if due and event.time >= due.time and arrived is not None and arrived >= due.time - _CLOCK_SLACK_SECONDS:
            del overdue[event.node]
    if not overdue:
        return None
    oldest = min(overdue.values(), key=lambda event: event.time)
    return Verdict(
        "checkpoint-not-synced",
        f"checkpoints of {name_some(overdue)} do not appear in S3: {oldest.name} was written "
        f"{format_duration(now - oldest.time)} ago, and would not survive the instance",
        nodes=list(overdue),
        advice="Check that the job's role may write to the checkpoint prefix (`orchestrator doctor`), and that a job "
        "in a VPC has an S3 endpoint.",
    )


def _covers(upload: UploadedEvent, checkpoint: CheckpointEvent) -> bool:
    """Return True if the upload includes the checkpoint. An interruption makes numbers repeat, so time counts too."""
    is_as_new = upload.commit >= (checkpoint.commit or 0)
    return is_as_new and upload.time >= checkpoint.time - _CLOCK_SLACK_SECONDS
