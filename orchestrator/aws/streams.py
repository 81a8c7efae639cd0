"""A training job's log read stream by stream, for a caller who may not search it, such as Studio's role."""

import heapq
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.logs import LOG_GROUP, MAX_EVENTS_PER_CALL, LogEvent, node_of, server_time, stream_prefix

_EVENTS_IN_MEMORY = 100_000  # a page of every stream is held while they are merged
_BY_TIME = attrgetter("time")


class JobStreams:
    """Reads as JobLog does and follows as LogTailer does, but with calls for each node, and with no filter."""

    def __init__(self, aws: Aws, job: str, node: str | None = None, start: int = 0) -> None:
        self._client = aws.client("logs")
        self._job = job
        self._node = node
        self._start = start
        # By stream, the time of the last event yielded, and how many had that time. A token would expire in a day.
        self._cursors: dict[str, tuple[int, int]] = {}

    def events(self) -> Iterator[LogEvent]:
        """Yield every event that has arrived and was not yielded yet, oldest first."""
        return self._unread(to_the_end=True)

    finish = events

    def poll(self) -> Iterator[LogEvent]:
        """Yield the new events, and end even if they come faster than they are read. A failed poll can be repeated."""
        return self._unread(to_the_end=False)

    def newest_first(self, expected: int) -> Iterator[LogEvent]:
        """Yield the events newest first. `expected` is how many the caller is likely to take."""
        streams, _ = self._streams()
        limits = min(expected, _page_size(streams)), _page_size(streams)
        return heapq.merge(*(self._backward(*entry, *limits) for entry in streams.items()), key=_BY_TIME, reverse=True)

    def _unread(self, to_the_end: bool) -> Iterator[LogEvent]:
        streams, now = self._streams()
        end = None if to_the_end else now + 2000  # `now` is rounded down
        yield from heapq.merge(
            *(self._forward(*one, end, _page_size(streams)) for one in streams.items()), key=_BY_TIME
        )

    def _streams(self) -> tuple[dict[str, str], int]:
        """Return the node of each stream, and CloudWatch's time."""
        query = {"logGroupName": LOG_GROUP, "logStreamNamePrefix": stream_prefix(self._job, self._node)}
        try:
            pages = list(self._client.pages("describe_log_streams", **query))
        except AwsError as error:
            if error.code == "ResourceNotFoundException":  # no job in this account has written a line yet
                return {}, 0
            raise
        names = (stream["logStreamName"] for page in pages for stream in page["logStreams"])
        nodes = {name: node_of(self._job, name) for name in names}
        return {name: node for name, node in nodes.items() if node and self._node in (None, node)}, server_time(
            pages[0]
        )

    def _forward(self, stream: str, node: str, end: int | None, limit: int) -> Iterator[LogEvent]:
        start, repeats = last, count = self._cursors.get(stream, (self._start, 0))
        query = {"startFromHead": True, "startTime": start, "limit": limit, **({"endTime": end} if end else {})}
        for page in self._pages(stream, query, "nextForwardToken"):
            for event in page:
                if repeats and event["timestamp"] == start:
                    repeats -= 1
                    continue
                yield _event(node, stream, event, count)
                last, count = event["timestamp"], count + 1 if event["timestamp"] == last else 1
                self._cursors[stream] = last, count

    def _backward(self, stream: str, node: str, first_limit: int, limit: int) -> Iterator[LogEvent]:
        query = {"startFromHead": False, "startTime": self._start, "limit": first_limit}
        position = 10**12
        for page in self._pages(stream, query, "nextBackwardToken"):
            query["limit"] = limit
            for event in reversed(page):
                yield _event(node, stream, event, position := position - 1)

    def _pages(self, stream: str, query: dict[str, Any], token: str) -> Iterator[list[dict[str, Any]]]:
        """Yield a stream's pages until the same token comes back. An empty page is not the end."""
        while True:
            response = self._client.get_log_events(logGroupName=LOG_GROUP, logStreamName=stream, **query)
            yield response["events"]
            if response.get(token) == query.get("nextToken"):
                return
            query["nextToken"] = response[token]


def _page_size(streams: dict[str, str]) -> int:
    return max(100, min(MAX_EVENTS_PER_CALL, _EVENTS_IN_MEMORY // max(1, len(streams))))


def _event(node: str, stream: str, event: dict[str, Any], position: int) -> LogEvent:
    """Make a LogEvent. GetLogEvents gives no id, so this one sorts a millisecond's events in their stream's order."""
    return LogEvent(
        node, stream, event["timestamp"], event.get("ingestionTime", 0), f"{position:013}", event["message"]
    )
