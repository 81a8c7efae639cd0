"""Following a log that has no cursor: each event once, and in order per node, however late it arrives.

CloudWatch is searched by an event's own time, and an event may arrive long after that time. So there are three reads:

- the *window*, the last few seconds, on every poll;
- a *backfill* of a node that shows in the window after a silence, before any of its new events is yielded;
- a slow *audit* of everything before the window, for what the other two missed.

They overlap, and a record of the events already yielded drops the repeats.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from orchestrator.aws.logs import MAX_STREAMS_PER_CALL, JobLog, LogEvent, Page

# In milliseconds. The window reaches further back while that is cheap.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 2_000, 30_000
_CHEAP_PAGES, _CHEAP_EVENTS = 3, 2_000
_AUDITED_EVENTS_PER_SECOND = 200
_AUDIT_PAGES_PER_POLL = 2
# An event is forgotten only when it is both this old and this far from the end.
REMEMBERED_MILLISECONDS, REMEMBERED_EVENTS = 600_000, 200_000


class LogTailer:
    """Yields each event of a job's log once, as it arrives. A poll that fails can be repeated."""

    def __init__(self, log: JobLog, clock: Callable[[], float] = time.monotonic) -> None:
        self._log = log
        self._clock = clock
        self._seen = _SeenEvents()
        self._window_start = 0
        self._window_length = 10_000
        self._lag: int | None = None  # the shortest time from an event to its being read
        self._audit: Iterator[Page] | None = None
        self._next_audit = 0.0

    def poll(self) -> Iterator[LogEvent]:
        """Yield what has arrived since the last poll. A very late event may wait for an audit."""
        is_first = not self._window_start
        yield from self._read_window()
        if is_first:
            self._schedule_audit()
        elif self._clock() >= self._next_audit:
            yield from self._continue_audit()

    def finish(self) -> Iterator[LogEvent]:
        """Yield all remaining events. Call it when no more will arrive."""
        for page in self._log.pages(self._seen.start):
            yield from self._emit(page.events)

    def _read_window(self) -> Iterator[LogEvent]:
        search = _Search(self._log.pages(self._window_start))
        for page in search.pages():
            fresh = [event for event in page.events if self._seen.is_new(event)]
            if fresh:
                lag = max(0, page.time - fresh[-1].time)
                self._lag = lag if self._lag is None else min(self._lag, lag)
            yield from self._emit(fresh)
        if search.page_count <= _CHEAP_PAGES and search.event_count <= _CHEAP_EVENTS:
            self._window_length = min(_LONGEST_WINDOW, self._window_length + 1000)
        else:
            self._window_length = max(_SHORTEST_WINDOW, self._window_length // 2)
        if self._lag is not None:
            start = min(search.began - self._lag - self._window_length, search.oldest_deferred)
            self._window_start = max(self._window_start, start)
        self._seen.forget_old(self._window_start)

    def _continue_audit(self) -> Iterator[LogEvent]:
        audit = self._audit or _Search(self._log.pages(self._seen.start, self._window_start)).pages()
        self._audit = None  # a read that fails begins again
        pages = list(islice(audit, _AUDIT_PAGES_PER_POLL))
        for page in pages:
            yield from self._seen.take_new(page.events)
        if len(pages) < _AUDIT_PAGES_PER_POLL:
            self._schedule_audit()
        else:
            self._audit = audit

    def _schedule_audit(self) -> None:
        self._next_audit = self._clock() + 2 + self._seen.size / _AUDITED_EVENTS_PER_SECOND

    def _emit(self, events: list[LogEvent]) -> Iterator[LogEvent]:
        yield from self._backfill(event for event in events if event.time >= self._window_start)
        yield from self._seen.take_new(events)

    def _backfill(self, events: Iterable[LogEvent]) -> Iterator[LogEvent]:
        """Yield the unseen events from before the window, for each of these nodes that had been silent."""
        # Nodes that were silent about equally long share a call, so that little is read twice.
        silent: dict[int, dict[str, int]] = defaultdict(dict)
        for node, stream in {(event.node, event.stream) for event in events}:
            last = self._seen.last_time.get(node, 0)
            if last < self._window_start:
                streams = {stream, *self._seen.streams[node]}
                silent[(self._window_start - last).bit_length() // 2] |= dict.fromkeys(streams, last)
        for group in silent.values():
            names = sorted(group)
            for first in range(0, len(names), MAX_STREAMS_PER_CALL):
                some = names[first : first + MAX_STREAMS_PER_CALL]
                for page in self._log.pages(min(group[name] for name in some), self._window_start - 1, some):
                    yield from self._seen.take_new(page.events)


class _Search:
    """One search over several pages, which defers the events that arrived while it ran.

    Such an event may have older neighbours on a page that was already read, and must not overtake them.
    """

    def __init__(self, pages: Iterator[Page]) -> None:
        self._pages = pages
        self.page_count = self.event_count = 0
        self.began = 0
        self.oldest_deferred = 1 << 62

    def pages(self) -> Iterator[Page]:
        cutoff = 0
        for page in self._pages:
            self.page_count += 1
            self.event_count += len(page.events)
            if self.page_count == 1:
                self.began = page.time
                cutoff = max([page.time, *(event.arrived for event in page.events)])
            deferred = (event.time for event in page.events if event.arrived > cutoff)
            self.oldest_deferred = min([self.oldest_deferred, *deferred])
            yield Page([event for event in page.events if event.arrived <= cutoff], page.time)


class _SeenEvents:
    """The events yielded since `start`, as hashes by second, and the time of each node's last one."""

    def __init__(self) -> None:
        self.start = 0
        self.size = 0
        self.last_time: dict[str, int] = {}
        self.streams: dict[str, set[str]] = defaultdict(set)
        self._hashes: dict[int, set[int]] = defaultdict(set)

    def is_new(self, event: LogEvent) -> bool:
        if event.time < self.start:
            return event.time > self.last_time.get(event.node, -1)
        return _fingerprint(event) not in self._hashes[event.time // 1000]

    def take_new(self, events: list[LogEvent]) -> Iterator[LogEvent]:
        for event in [event for event in events if self.is_new(event)]:
            self._hashes[event.time // 1000].add(_fingerprint(event))
            self.size += 1
            self.last_time[event.node] = max(event.time, self.last_time.get(event.node, 0))
            self.streams[event.node].add(event.stream)
            yield event

    def forget_old(self, now: int) -> None:
        if self.size <= REMEMBERED_EVENTS:
            return
        for second in sorted(self._hashes):
            if self.size <= REMEMBERED_EVENTS or second * 1000 > now - REMEMBERED_MILLISECONDS:
                return
            self.size -= len(self._hashes.pop(second))
            self.start = max(self.start, (second + 1) * 1000)


def _fingerprint(event: LogEvent) -> int:
    return hash((event.stream, event.time, event.id))
