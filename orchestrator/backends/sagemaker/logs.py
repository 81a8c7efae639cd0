"""A training job's log as lines of plain text, and when to stop waiting for more."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.following import LogTailer
from orchestrator.aws.logs import JobLog, LogEvent
from orchestrator.aws.streams import JobStreams
from orchestrator.aws.training import describe_job
from orchestrator.backends.base import FINAL_STATES, OUTAGE_SECONDS, Description, LogDeniedError, LogLine, Tail
from orchestrator.backends.sagemaker.description import describe
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.events import EVENT_PREFIX, Event
from orchestrator.contract.loglines import plain_text, unescape_cloudwatch

POLL_SECONDS = 1.0
LATE_LINE_SECONDS = 10.0  # how long a log must be quiet after its job, unless every node has logged its end
_CLOCK_SLACK_SECONDS = 60
_EXTRA_EVENTS = 200  # asked for beyond a tail's count, for those that it does not show

_Line = TypeVar("_Line", bound=LogLine | None)


def read_lines(
    aws: Aws, job: Description, node: str | None, containing: Sequence[str], tail: Tail | None = None
) -> Iterator[LogLine]:
    def read(may_search: bool) -> Iterator[LogLine]:
        if tail:
            return _lines(_newest(aws, job, node, containing, tail, may_search))
        return _lines(_log(aws, job, node, containing, _start_of(job), may_search).events())

    return _search_or_read_streams(read)


def follow_lines(
    aws: Aws, job: Description, node: str | None, containing: Sequence[str], tail: Tail | None = None
) -> Iterator[LogLine | None]:
    if job.ended and time.time() - job.ended > 6 * LATE_LINE_SECONDS:
        yield from read_lines(aws, job, node, containing, tail)
        return

    def follow(may_search: bool) -> Iterator[LogLine | None]:
        newest = _newest(aws, job, node, containing, tail, may_search) if tail else []
        start = newest[0].time if newest else _start_of(job)
        log = _log(aws, job, node, containing and [*containing, EVENT_PREFIX], start, may_search)
        return _follow(aws, job, LogTailer(log) if isinstance(log, JobLog) else log, 1 if node else job.nodes or 1)

    yield from _search_or_read_streams(follow)


def _search_or_read_streams(read: Callable[[bool], Iterator[_Line]]) -> Iterator[_Line]:
    """Read by search, or stream by stream if that is denied. A denial midway is final, as lines would repeat."""
    has_begun = False
    for may_search in (True, False):
        try:
            for line in read(may_search):
                has_begun = has_begun or line is not None
                yield line
            return
        except AwsError as error:
            if error.kind != "denied":
                raise
            if has_begun or not may_search:
                raise LogDeniedError(str(error)) from error


def _log(
    aws: Aws, job: Description, node: str | None, containing: Sequence[str], start: int, may_search: bool
) -> JobLog | JobStreams:
    return JobLog(aws, job.name, node, containing, start) if may_search else JobStreams(aws, job.name, node, start)


def _start_of(job: Description) -> int:
    """Return the time to search from. All jobs share one log group, so an open start may give many empty pages."""
    return int((job.created - _CLOCK_SLACK_SECONDS) * 1000)


def _newest(
    aws: Aws, job: Description, node: str | None, containing: Sequence[str], tail: Tail, may_search: bool
) -> list[LogEvent]:
    """Return the events that hold the tail, oldest first."""
    expected = tail.count + _EXTRA_EVENTS
    if may_search and tail.without and not containing:
        log = JobLog(aws, job.name, node, start=_start_of(job), without=tail.without)
        if found := _take_tail(log.newest_first(expected), tail):  # AWS documents no pattern that only excludes
            return found
    return _take_tail(_log(aws, job, node, containing, _start_of(job), may_search).newest_first(expected), tail)


def _take_tail(newest_first: Iterable[LogEvent], tail: Tail) -> list[LogEvent]:
    """Pick the tail's events. Stop early only once time runs backwards, as CloudWatch may ignore the direction."""
    kept: list[tuple[int, int, str, LogEvent]] = []
    count = max(1, tail.count)  # following goes on from the oldest one
    for event in newest_first:
        if len(kept) == count and event.time < kept[0][0]:
            break
        if any(tail.shows(line.text) for line in _lines([event])):
            keep = heapq.heappush if len(kept) < count else heapq.heappushpop
            keep(kept, (event.time, event.arrived, event.id, event))
    return [entry[-1] for entry in sorted(kept)]


def _follow(aws: Aws, job: Description, tailer: LogTailer | JobStreams, nodes: int) -> Iterator[LogLine | None]:
    final_states: dict[str, str | None] = {}  # by node, the state that its last line gave
    last_activity = last_success = time.monotonic()
    while True:
        began = time.monotonic()
        try:
            if job.state not in FINAL_STATES:
                job, last_activity = describe(describe_job(aws, job.name)), began
            for line in _lines(tailer.poll()):
                final_states[line.node] = _final_state(line)
                yield line
                last_activity = time.monotonic()
            all_ended = sum(state == job.state for state in final_states.values()) >= nodes
            if job.state in FINAL_STATES and (all_ended or began - last_activity >= LATE_LINE_SECONDS):
                yield from _lines(tailer.finish())
                return
            yield None
            last_success = time.monotonic()
        except AwsError as error:
            if error.kind == "denied":
                raise
            if not error.transient or time.monotonic() - last_success > OUTAGE_SECONDS:
                raise _lost_track(job, error) from error
        time.sleep(max(0, began + POLL_SECONDS - time.monotonic()))


def _lines(events: Iterable[LogEvent]) -> Iterator[LogLine]:
    for event in events:
        for text in unescape_cloudwatch(event.message).removesuffix("\n").split("\n"):
            yield LogLine(event.node, event.time / 1000, plain_text(text))


def _final_state(line: LogLine) -> str | None:
    """Return the state in the line's `ended` event, or None for any other line."""
    event = Event.from_line(line.text)
    return str(event.data.get("state")) if event and event.kind == "ended" else None


def _lost_track(job: Description, error: AwsError) -> OrchestratorError:
    if job.state in FINAL_STATES:
        return error
    return OrchestratorError(
        f"{error}. The job goes on, and is still billing: follow it again with `orchestrator logs {job.name} -f`"
    )
