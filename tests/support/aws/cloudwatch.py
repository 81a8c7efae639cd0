"""CloudWatch Logs, with the documented paging, limits and errors."""

import bisect
import itertools
import json
import re
import threading
import time
from collections import defaultdict, deque

from tests.support.aws.server import THROTTLED, Refusal

GROUP = "/aws/sagemaker/TrainingJobs"
_YEAR_2024 = 1_704_067_200_000


def escaped(line):
    """Escape control characters as SageMaker's log agent does."""
    return re.sub(r"[\x00-\x1f]", lambda match: f"#{ord(match[0]):03o}", line)


class CloudWatch:
    """The training jobs' log group. A test adds events with `put`, and sets how paging and filters behave."""

    def __init__(self):
        self.now = lambda: int(time.time() * 1000)
        self.page_events = 10_000
        self.calls_per_second = 5  # the lowest quota of any region
        self.empty_pages = False  # every other page is then empty
        self.obeys_filters = True
        self._events = []  # (timestamp, number, arrival, stream, message), in order
        self.newest_first = "obeyed"  # or "ignored" or "refused", as a region might
        self._streams = defaultdict(list)  # the same events, by stream
        self._numbers = itertools.count()
        self._calls = defaultdict(deque)
        self._lock = threading.Lock()

    def put(self, stream, message, timestamp=None):
        """Add an event that arrives now, whatever its timestamp."""
        with self._lock:
            event = (self.now() if timestamp is None else timestamp, next(self._numbers), self.now(), stream, message)
            bisect.insort(self._events, event)
            bisect.insort(self._streams[stream], event)

    def FilterLogEvents(self, query):
        self._check("filter", self.calls_per_second, query)
        wanted, start, end = self._selector(query), query.get("startTime", 0), query.get("endTime", 1 << 62)
        backward = query.get("startFromHead") is False and self.newest_first != "ignored"
        if end < start or (backward and (start < _YEAR_2024 or self.newest_first == "refused")):
            raise Refusal("InvalidParameterException", "The range of time or the direction is not supported.")
        token = json.loads(query.get("nextToken", "null")) or {"rest": True}
        if self.empty_pages and token["rest"]:
            return {"events": [], "nextToken": json.dumps({**token, "rest": False})}
        page, rest = self._page(self._events, (start,), (end + 1,), token.get("at"), backward, query, wanted)
        events = [{**_fields(one), "logStreamName": one[3], "eventId": f"{one[0]}{one[1]:043}"} for one in page]
        return {"events": events, **({"nextToken": json.dumps({"at": rest, "rest": True})} if rest else {})}

    def DescribeLogStreams(self, query):
        self._check("describe", 5 * self.calls_per_second, query)
        names = sorted(name for name in list(self._streams) if name.startswith(query.get("logStreamNamePrefix", "")))
        names = [name for name in names if name >= query.get("nextToken", "")]
        # lastEventTimestamp may lag by an hour or more, so here it never moves.
        streams = [{"logStreamName": name, "lastEventTimestamp": self._streams[name][0][0]} for name in names[:50]]
        return {"logStreams": streams, **({"nextToken": names[50]} if names[50:] else {})}

    def GetLogEvents(self, query):
        self._check("get", 2 * self.calls_per_second, query)
        if query["logStreamName"] not in self._streams:
            raise Refusal("ResourceNotFoundException", "The specified log stream does not exist.")
        backward = not query.get("startFromHead")
        token = json.loads(query.get("nextToken", "null")) or {"at": None, "rest": True, "backward": backward}
        if token["backward"] != backward:
            raise Refusal("InvalidParameterException", "The token is for the other direction.")
        ends = (query.get("startTime", 0),), (query.get("endTime", 1 << 62),)
        page, _ = self._page(self._streams[query["logStreamName"]], *ends, token["at"], backward, query)
        if page and self.empty_pages and token["rest"]:
            page, token = [], {**token, "rest": False}
        elif page:
            token = {**token, "at": _past(page[-1], backward), "rest": True}
        tokens = {"nextForwardToken": "unusable", "nextBackwardToken": "unusable"}
        tokens["nextBackwardToken" if backward else "nextForwardToken"] = json.dumps(token)
        return {"events": [_fields(event) for event in sorted(page)], **tokens}

    def _page(self, events, low, high, at, backward, query, wanted=lambda stream, message: True):
        """Return the events from `low` up to but not including `high`, and where to go on if there are more."""
        if at:
            low, high = (low, tuple(at)) if backward else (tuple(at), high)
        page, room = [], 1 << 20
        with self._lock:
            indexes = range(bisect.bisect_left(events, low), bisect.bisect_left(events, high))
            for index in reversed(indexes) if backward else indexes:
                if wanted(*events[index][3:]):
                    room -= len(events[index][4].encode()) + 26
                    if page and (room < 0 or len(page) >= min(self.page_events, query.get("limit", 10_000))):
                        return page, _past(page[-1], backward)
                    page.append(events[index])
        return page, None

    def _check(self, operation, per_second, query):
        with self._lock:
            calls = self._calls[operation]
            while calls and calls[0] <= time.monotonic() - 1:
                calls.popleft()
            if len(calls) >= per_second:
                raise THROTTLED
            calls.append(time.monotonic())
        if query.get("limit", 1) > 10_000:
            raise Refusal("InvalidParameterException", "The limit is at most 10000.")
        if query["logGroupName"] != GROUP or not self._events:
            raise Refusal("ResourceNotFoundException", "The specified log group does not exist.")
        names = query.get("logStreamNames", ())
        if len(names) > 100 or (names and "logStreamNamePrefix" in query):
            raise Refusal("InvalidParameterException", "Give a prefix, or up to 100 stream names.")

    def _selector(self, query):
        names, prefix = set(query.get("logStreamNames", ())), query.get("logStreamNamePrefix", "")
        pattern = query.get("filterPattern", "")
        if not re.fullmatch(r'|-?"[^"]+"|\?"[^"]+"( \?"[^"]+")+', pattern):
            raise Refusal("InvalidParameterException", "Invalid filter pattern")
        terms = re.findall(r'"([^"]+)"', pattern)
        excludes = pattern.startswith("-")
        if not self.obeys_filters:  # as moto does not
            prefix, terms = "", []
        return lambda stream, message: (
            (stream in names if names else stream.startswith(prefix))
            and (not terms or any(term in message for term in terms) != excludes)
        )


def _past(event, backward):
    return [event[0], event[1] + (not backward)]


def _fields(event):
    return {"timestamp": event[0], "ingestionTime": event[2], "message": event[4]}
