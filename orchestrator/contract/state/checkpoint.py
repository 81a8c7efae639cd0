"""Finds a run's newest checkpoint in its events, and whether that has reached the store."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.contract.state.payloads import (
    CheckpointEvent,
    PhaseEvent,
    ResumedEvent,
    StartedEvent,
    TypedEvent,
    UploadedEvent,
)

_ROUNDING_SECONDS = 0.001  # of an event's time


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as `status` shows it. What is not known is None."""

    name: str  # its file or folder, or `.` if it is several files
    saved: float | None  # seconds since the epoch
    bytes: int | None = None
    commit: int | None = None
    uploaded: bool | None = None  # None from a release that did not report uploads
    last_uploaded: "Checkpoint | None" = None  # the one that the store has, while this one is not uploaded
    location: str | None = None  # of the store

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "last_uploaded": self.last_uploaded.to_dict() if self.last_uploaded else None}


def newest_checkpoint(events: Iterable[TypedEvent], leader: str | None) -> Checkpoint | None:
    """Return the checkpoint that a restart would take. The events must be in the order of their times."""
    tracker = _CheckpointTracker()
    for event in events:
        match event:
            case CheckpointEvent():
                tracker.commit(event)
            case UploadedEvent():
                tracker.upload(event)
            case ResumedEvent(skips_training=False):
                tracker.resume(event)
            case StartedEvent() if event.node == leader:
                tracker.lose_disks()
            case PhaseEvent(phase="training") if event.node == leader:
                tracker.has_trained = True
    newest = tracker.newest
    return replace(newest, last_uploaded=tracker.stored) if newest and newest.uploaded is False else newest


class _CheckpointTracker:
    """The newest checkpoint anywhere, and the newest in the store."""

    def __init__(self) -> None:
        self.newest: Checkpoint | None = None
        self.stored: Checkpoint | None = None
        self.lose_disks()

    def lose_disks(self) -> None:
        self.has_trained = False  # until then, the nodes have only what came from the store
        self._committed: list[Checkpoint] = []
        self._last_upload = 0
        if self.newest and self.newest.uploaded is False:
            self.newest = self.stored

    def commit(self, event: CheckpointEvent) -> None:
        # Each kind of event is held back for up to a second, so that of the upload may have come first.
        uploaded = None if event.commit is None else event.commit <= self._last_upload
        self.newest = Checkpoint(event.name, event.time, event.bytes, event.commit, uploaded)
        self._committed.append(self.newest)
        if uploaded:
            self.stored = self.newest

    def upload(self, event: UploadedEvent) -> None:
        # A file that is added beside a checkpoint makes a later commit of the same name.
        self._last_upload = event.commit
        known = (one for one in [*reversed(self._committed), self.stored] if one and one.name == event.name)
        found = next((one for one in known if (one.commit or 0) <= event.commit), Checkpoint(event.name, None))
        self.stored = replace(found, uploaded=True)
        if not self.newest or (self.newest.commit or 0) <= event.commit:
            self.newest = self.stored

    def resume(self, event: ResumedEvent) -> None:
        name, saved = event.name, event.committed_at
        if not name:
            self.newest = self.newest or Checkpoint(event.matched, None)
        elif not self.has_trained:
            self.newest = self.stored = Checkpoint(name, saved, uploaded=True)
        else:
            # A name may be saved again and again, and each event comes a little after its commit.
            known = (one for one in [*self._committed, self.stored] if one and one.name == name)
            later = (one for one in known if (one.saved or 0) >= (saved or 0) - _ROUNDING_SECONDS)
            found = min(later, key=lambda one: one.saved or 0, default=Checkpoint(name, saved, uploaded=False))
            self.newest = self.stored if self.stored == replace(found, uploaded=True) else found
