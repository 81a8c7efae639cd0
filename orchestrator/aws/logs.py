"""A training job's streams in CloudWatch Logs, read together so that the number of calls does not grow with nodes."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
MAX_STREAMS_PER_CALL = 100
MAX_EVENTS_PER_CALL = 10_000


class LogEvent(NamedTuple):
    """One CloudWatch event, and the node that wrote it."""

    node: str
    stream: str
    time: int  # milliseconds since the epoch, as all of CloudWatch's times
    arrived: int
    id: str
    message: str


@dataclass(frozen=True)
class Page:
    """The job's events in one response of CloudWatch."""

    events: list[LogEvent]
    time: int  # by CloudWatch's clock, rounded down to the second


class JobLog:
    """Searches a job's events with FilterLogEvents.

    `containing` asks CloudWatch for only the events that hold one of these texts, and `without` for only those that
    lack this one. Others may still come. Nothing before `start` is searched.
    """

    def __init__(
        self,
        aws: Aws,
        job: str,
        node: str | None = None,
        containing: Sequence[str] = (),
        start: int = 0,
        without: str = "",
    ) -> None:
        self._client = aws.client("logs")
        self._job = job
        self._start = start
        self._node = node
        either = "?" if len(containing) > 1 else ""
        self._pattern = " ".join(f'{either}"{text.strip()}"' for text in containing)
        self._pattern = self._pattern or (f'-"{without}"' if without else "")

    def events(self) -> Iterator[LogEvent]:
        """Yield every event that has arrived, oldest first."""
        for page in self.pages():
            yield from page.events

    def newest_first(self, expected: int) -> Iterator[LogEvent]:
        """Yield the events newest first, or oldest first where AWS refuses that order.

        `expected` is how many events the caller is likely to take.
        """
        query = {"startFromHead": False, "startTime": self._start, "limit": min(expected, MAX_EVENTS_PER_CALL)}
        for page in self._search(query):
            query["limit"] = MAX_EVENTS_PER_CALL
            yield from page.events

    def pages(self, start: int = 0, end: int | None = None, streams: Sequence[str] = ()) -> Iterator[Page]:
        """Yield the pages from `start` to `end`, both included. A page may be empty without being the last."""
        query: dict[str, Any] = {"startTime": max(start, self._start)}
        if streams:
            query["logStreamNames"] = list(streams)
        if end is not None:
            query["endTime"] = end
        if end is None or end >= query["startTime"]:
            yield from self._search(query)

    def _search(self, query: dict[str, Any]) -> Iterator[Page]:
        query["logGroupName"] = LOG_GROUP
        if "logStreamNames" not in query:
            query["logStreamNamePrefix"] = stream_prefix(self._job, self._node)
        if self._pattern:
            query["filterPattern"] = self._pattern
        while response := self._request_page(query):
            yield Page(self._own_events(response), server_time(response))
            if response.get("nextToken") in (None, "", query.get("nextToken")):
                return
            query["nextToken"] = response["nextToken"]

    def _request_page(self, query: dict[str, Any]) -> Any:
        try:
            return self._client.filter_log_events(**query)
        except AwsError as error:
            if error.code == "ResourceNotFoundException":  # no job in this account has written a line yet
                return None
            only_for_speed = [name for name in ("filterPattern", "startFromHead") if name in query]
            if error.code == "InvalidParameterException" and only_for_speed and "nextToken" not in query:
                del query[only_for_speed[0]]
                return self._request_page(query)
            raise

    def _own_events(self, response: dict[str, Any]) -> list[LogEvent]:
        events = []
        for event in response.get("events", ()):
            stream = event["logStreamName"]
            if (node := node_of(self._job, stream)) and self._node in (None, node):
                arrived = event.get("ingestionTime", 0)
                events.append(LogEvent(node, stream, event["timestamp"], arrived, event["eventId"], event["message"]))
        return events


def stream_prefix(job: str, node: str | None = None) -> str:
    """Return the prefix of a job's or a node's streams. It ends in a slash or a dash, so job-1 excludes job-10."""
    return f"{job}/{node}-" if node and node.startswith("algo-") else f"{job}/"


@lru_cache(maxsize=4096)
def node_of(job: str, stream: str) -> str | None:
    """Return a stream's node, such as `algo-2` for `JOB/algo-2-1798177000`. Other names are made safe as file names.

    Return None for another job's stream, and for that of the SSM agent, which remote debugging runs beside a node.
    """
    if not stream.startswith(stream_prefix(job)) or stream.endswith("/ssm"):
        return None
    stream = stream.removeprefix(stream_prefix(job))
    if host := re.search(r"\balgo-[0-9]+", stream):
        return host[0]
    return re.sub(r"[^A-Za-z0-9_-]", "_", re.sub(r"-[0-9]{9,}$", "", stream))[:100] or "_"


def server_time(response: dict[str, Any]) -> int:
    """Return the response's Date header in milliseconds, or this machine's time if it has none."""
    try:
        return int(parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp() * 1000)
    except (KeyError, ValueError):
        return int(time.time() * 1000)
