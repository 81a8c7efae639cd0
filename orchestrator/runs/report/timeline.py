"""What each node was doing at each moment, from the platform's phases and the nodes' events. No I/O and no clock."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from orchestrator.backends.base import Description
from orchestrator.contract.names import natural_key
from orchestrator.contract.state import RunState
from orchestrator.contract.state.node import Attempt
from orchestrator.contract.state.payloads import CheckpointEvent, PhaseEvent, ResumedEvent, TypedEvent, VerdictEvent
from orchestrator.runs.relaunch.endings import RELAUNCHING
from orchestrator.runs.status import restarts_of


class Activity(NamedTuple):
    """How a kind of span counts in the account, and how the page explains it."""

    worth: Literal["useful", "overhead", "lost"]
    meaning: str


ACTIVITIES = {
    "waiting": Activity("overhead", "for instances, or for the other nodes"),
    "download": Activity("overhead", "inputs, checkpoints and the image"),
    "prepare": Activity("overhead", "requirements, the prepare step, and the script's start"),
    "training": Activity("useful", "work that was kept"),
    "discarded": Activity("lost", "training that was done again, or that no checkpoint kept"),
    "hung": Activity("lost", "ranks waited and nothing moved"),
    "restarting": Activity("lost", "from a failure or an interruption to the next step"),
    "finalize": Activity("overhead", "the finalize step, and gathering the model"),
    "upload": Activity("overhead", "the model and the output"),
}

_UNBILLED = (
    "Pending",
    "Starting",
    "LaunchingMLInstances",
    "PreparingTrainingStack",
    "Interrupted",
    "Restarting",
    RELAUNCHING,
)


class TimelineSpan(NamedTuple):
    """A period in which a node did one thing."""

    start: float
    end: float
    activity: str
    billed: bool = True


Period = tuple[float, float]


def timelines(
    description: Description, state: RunState, attempts: Sequence[Attempt], end: float
) -> dict[str, list[TimelineSpan]]:
    """Return, for each node, spans that cover the run from its creation to `end` without gap or overlap."""
    nodes = {event.node: state.nodes[event.node] for event in state.events(TypedEvent)}
    names = nodes.keys() | {f"algo-{number + 1}" for number in range(description.nodes or not nodes)}
    hangs: list[Period] = []
    for node in nodes.values():
        hangs += node.hangs if node.hung_since is None else [*node.hangs, (node.hung_since, end)]
    discarded = _discarded(state, attempts, end)
    timeline = {}
    for name in sorted(names, key=natural_key):
        marks = list(_platform_marks(description, has_agent=bool(nodes)))
        if name in nodes:
            marks += [TimelineSpan(start, 0, activity) for start, activity in nodes[name].activities]
        spans = _overlay(_spans(marks, description.created, end), hangs, "hung")
        timeline[name] = _overlay(spans, discarded, "discarded")
    return timeline


def _platform_marks(description: Description, has_agent: bool) -> Iterable[TimelineSpan]:
    """Yield a mark, which is a span whose end is not known yet, for each of the platform's phases."""
    again, restarts = False, restarts_of(description)
    for phase in description.phases:
        again |= phase in restarts
        if phase.name in _UNBILLED:
            yield TimelineSpan(phase.start, 0, "restarting" if again else "waiting", billed=False)
        # Training begins while the image is pulled, and only our agent says when that ends.
        elif phase.name.startswith("Downloading") or (phase.name == "Training" and has_agent):
            yield TimelineSpan(phase.start, 0, "restarting" if again else "download")
        elif phase.name in ("Training", "Uploading"):
            yield TimelineSpan(phase.start, 0, "training" if phase.name == "Training" else "upload")


def _spans(marks: list[TimelineSpan], start: float, end: float) -> list[TimelineSpan]:
    """End each mark where the next begins, and merge equal neighbours."""
    ordered = [
        TimelineSpan(start, 0, "waiting", billed=False),
        *sorted(marks, key=lambda mark: mark.start),
        TimelineSpan(end, 0, ""),
    ]
    spans: list[TimelineSpan] = []
    for mark, following in pairwise(ordered):
        span = mark._replace(start=max(start, mark.start), end=min(end, following.start))
        if span.end > span.start and spans and spans[-1][2:] == span[2:]:
            spans[-1] = spans[-1]._replace(end=span.end)
        elif span.end > span.start:
            spans.append(span)
    return spans


def _discarded(state: RunState, attempts: Sequence[Attempt], end: float) -> list[Period]:
    """Return the periods whose work was lost, by walking back along the checkpoints that the attempts loaded."""
    periods, until = [], end
    kept = None  # up to when the work of the attempts before this one lives on
    for attempt in reversed(attempts):
        kept_here = _kept_at_the_end(state, attempt, until) if kept is None else kept
        periods.append((max(kept_here, attempt.started), until))
        if kept_here >= attempt.started and (attempt.trained_from is not None or attempt.resumed_from):
            kept = _loaded_save(state, attempt)
        until = attempt.started
    return periods


def _kept_at_the_end(state: RunState, attempt: Attempt, until: float) -> float:
    """Return up to when the last attempt's work is kept: all of it if it got through, else to its last checkpoint."""
    during = [event for event in state.events_by_time(TypedEvent) if attempt.started <= event.time <= until]
    if attempt.outcome in ("running", "completed") or _finished_training(during):
        return math.inf
    return max((event.time for event in during if isinstance(event, CheckpointEvent)), default=attempt.started)


def _finished_training(events: Iterable[TypedEvent]) -> bool:
    # Artifacts are gathered after a failure or a stop as well, so what came first decides.
    for event in events:
        match event:
            case PhaseEvent(phase="finalize" | "artifacts"):
                return True
            case PhaseEvent(phase="stopping") | VerdictEvent():
                return False
    return False


def _loaded_save(state: RunState, attempt: Attempt) -> float:
    """Return when the checkpoint that this attempt resumed from was saved."""
    if not attempt.resumed_from or attempt.loaded is False:
        return -math.inf
    resumed = next((event for event in state.events_by_time(ResumedEvent) if event.time >= attempt.started), None)
    if resumed and resumed.skips_training:
        return math.inf
    if resumed and resumed.committed_at:
        return resumed.committed_at
    saves = [event for event in state.events(CheckpointEvent) if event.time <= attempt.started]
    named = [event for event in saves if event.name == attempt.checkpoint]
    return max((event.time for event in named or saves), default=-math.inf)


def _overlay(spans: list[TimelineSpan], periods: Iterable[Period], activity: str) -> list[TimelineSpan]:
    """Return the spans, with any training that falls in one of the periods changed to this activity."""
    for start, end in periods:
        pieces = []
        for span in spans:
            first, last = max(start, span.start), min(end, span.end)
            if span.activity == "training" and first < last:
                pieces += [span._replace(end=first), TimelineSpan(first, last, activity), span._replace(start=last)]
            else:
                pieces.append(span)
        spans = [piece for piece in pieces if piece.end > piece.start]
    return spans
