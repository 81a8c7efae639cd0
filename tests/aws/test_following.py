"""LogTailer against CloudWatch's stand-in, on a simulated clock."""

import heapq
import itertools
import random
from collections import defaultdict
from email.utils import formatdate

import pytest

from orchestrator.aws import following
from orchestrator.aws.errors import AwsError
from orchestrator.aws.following import LogTailer
from orchestrator.aws.logs import JobLog
from tests.support.aws.cloudwatch import CloudWatch
from tests.support.aws.server import Refusal

START = 1_800_000_000_000


class SimulatedLog:
    """A job's log, and the Aws object that reads it. A call takes 0.2 s, during which events go on arriving."""

    def __init__(self, page_events=10_000, failure_rate=0.0, seed=0):
        self.now = START
        self.logs = CloudWatch()
        self.logs.now, self.logs.page_events, self.logs.calls_per_second = lambda: self.now, page_events, 10**9
        self.tailer = LogTailer(JobLog(self, "job"), clock=lambda: self.now / 1000)
        self.written, self.shown = defaultdict(list), defaultdict(list)
        self.delays, self.events_read = [], 0
        self._coming, self._numbers = [], itertools.count()
        self._random, self._failure_rate = random.Random(seed), failure_rate

    def write(self, node, at, arrives, stream=1):
        text = f"line {len(self.written[node])}"
        self.written[node].append(text)
        heapq.heappush(self._coming, (START + arrives, next(self._numbers), f"job/{node}-{stream}", text, START + at))

    def follow(self, until):
        while self.now < START + until:
            began = self.now
            try:
                self.show(self.tailer.poll())
            except AwsError as error:
                assert error.transient
            self._advance(max(0, began + 1000 - self.now))

    def finish(self):
        self._failure_rate = 0
        self.show(self.tailer.finish())

    def show(self, events):
        for event in events:
            self.shown[event.node].append(event.message)
            self.delays.append(self.now - event.arrived)

    def client(self, service):
        return self

    def filter_log_events(self, **query):
        self._advance(200)
        if self._random.random() < self._failure_rate:
            raise AwsError("the connection broke", "unavailable")
        try:
            answer = self.logs.FilterLogEvents(query)
        except Refusal as refusal:
            raise AwsError(refusal.message, "other", refusal.code) from None
        self.events_read += len(answer["events"])
        return {**answer, "ResponseMetadata": {"HTTPHeaders": {"date": formatdate(self.now // 1000, usegmt=True)}}}

    def _advance(self, milliseconds):
        self.now += milliseconds
        while self._coming and self._coming[0][0] <= self.now:
            self.logs.put(*heapq.heappop(self._coming)[2:])


@pytest.mark.parametrize("seed", range(25))
def test_every_line_comes_once_and_in_order_however_nodes_lag(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(following, "REMEMBERED_EVENTS", chance.choice([50, 200_000]))
    log = SimulatedLog(chance.choice([7, 40, 10_000]), chance.choice([0, 0.05]), seed)
    log.logs.empty_pages = chance.random() < 0.3
    log.logs.obeys_filters = chance.random() < 0.8
    log.logs.put("job-2/algo-1-1", "another job's line")
    for number in range(1, chance.randint(2, 7)):
        at = arrives = 0
        for _ in range(chance.randint(0, 120)):
            at += chance.choice([0, 0, 5, 300, 1000, 1000, 25_000])
            lag = chance.choice([0, 500, 4000]) if chance.random() < 0.95 else chance.randint(20_000, 200_000)
            arrives = max(arrives, at + lag)
            if at < 700_000:
                log.write(f"algo-{number}", at, arrives, stream=at // 200_000)
    log.follow(until=910_000)
    log.finish()
    assert log.shown == log.written


def test_a_line_that_is_hours_late_and_older_than_its_neighbours_shows_while_the_job_runs():
    log = SimulatedLog()
    for second in range(60):
        log.write("algo-1", second * 1000, second * 1000)
    log.write("algo-1", -7_200_000, 30_000)
    log.follow(until=62_000)
    assert sorted(log.shown["algo-1"]) == sorted(log.written["algo-1"])


def test_256_nodes_that_wake_together_are_shown_within_seconds():
    log = SimulatedLog()
    for at in (0, 60_000):
        for number in range(256):
            log.write(f"algo-{number + 1}", at, at)
    log.follow(until=70_000)
    assert log.shown == log.written
    assert max(log.delays) <= 3000


def test_a_big_backlog_is_not_read_again_and_again():
    log = SimulatedLog()
    for number in range(30_000):
        log.write(f"algo-{number % 3 + 1}", -100_000 + number, 0)
    log.write("algo-1", 50_000, 50_000)
    log.follow(until=100_000)
    assert log.shown == log.written
    assert log.events_read < 3 * 30_000
    assert log.delays[-1] <= 3000
