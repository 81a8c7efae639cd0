import random

import pytest

from orchestrator.backends.base import Description, Phase
from orchestrator.contract.events import Event
from orchestrator.contract.state import RunState
from orchestrator.contract.verdict import Verdict
from orchestrator.runs.status import status_of

CRASH = Verdict("rank-killed", "rank 1 on algo-2 was killed", [1], ["algo-2"])
STALL = Verdict("rank-stalled", "rank 0 on algo-1 does nothing", [0], ["algo-1"])
LOST = Verdict("node-lost", "algo-1 does not answer", [], ["algo-1"])


def story(*steps):
    """Each step is (kind, attempt, data), or that after a node's name. One second passes between them."""
    steps = [step if step[0].startswith("algo") else ("algo-1", *step) for step in steps]
    return [Event(kind, "run", node, attempt, 0, time, data) for time, (node, kind, attempt, data) in enumerate(steps)]


def boots(attempt=0):
    return [("started", 0, {"node_rank": 0}), ("algo-2", "started", 0, {"node_rank": 1}), trains(attempt)]


def trains(attempt):
    return ("phase", attempt, {"phase": "training"})


def fails(attempt, verdict, restart):
    return ("verdict", attempt, {"verdict": verdict.to_dict(), "restart": restart, "reason": "because"})


def status(state, events, **fields):
    return status_of(Description("run", state, 0, **fields), "local", RunState.of(events))


def test_the_json_of_a_plain_success():
    shown = status("completed", story(*boots(), ("ended", 0, {"state": "completed"}))).to_dict()
    designed = {
        "name": "run",
        "state": "completed",
        "attempts": 1,
        "stop_reason": None,
        "verdict": None,
        "warnings": [],
    }
    assert designed.items() <= shown.items()


def test_attempts_span_restarts_and_spot_interruptions_in_any_order_between_nodes():
    events = story(
        *boots(),
        *boots(),  # no checkpoint yet, so the count starts again
        fails(0, CRASH, restart=True),
        ("phase", 0, {"phase": "restarting"}),
        ("resumed", 1, {"checkpoint": "1.pt", "at": "train"}),
        trains(1),
        ("started", 0, {"node_rank": 0}),
        ("phase", 0, {"phase": "waiting"}),
        ("resumed", 2, {"checkpoint": "2.pt", "at": "train"}),
        trains(2),
        fails(2, STALL, restart=False),
        ("algo-2", "ended", 2, {"state": "failed", "verdict": LOST.to_dict()}),
        ("ended", 2, {"state": "failed", "verdict": STALL.to_dict()}),
    )
    for seed in range(30):
        queues = {node: iter([event for event in events if event.node == node]) for node in ("algo-1", "algo-2")}
        order = random.Random(seed).sample([event.node for event in events], len(events))
        result = status("failed", [next(queues[node]) for node in order])
        assert [(one.number, one.outcome, one.resumed_from, one.verdict) for one in result.history] == [
            (0, "interrupted", None, None),
            (0, "failed", None, CRASH),
            (1, "interrupted", "1.pt", None),
            (2, "failed", "2.pt", STALL),
        ]
        assert (result.attempts, result.verdict) == (4, STALL)


@pytest.mark.parametrize("state", ["running", "completed", "stopped"])
def test_a_fault_that_was_recovered_from_is_not_the_runs_verdict(state):
    result = status(state, story(*boots(), fails(0, CRASH, restart=True), trains(1)))
    assert result.verdict is None
    assert [(attempt.outcome, attempt.verdict) for attempt in result.history] == [("failed", CRASH), (state, None)]


def test_a_followers_verdict_counts_when_the_leader_is_lost():
    assert status("failed", story(*boots(), ("algo-2", *fails(0, LOST, restart=False)))).verdict == LOST


def test_a_notice_shows_only_while_it_holds_and_a_warning_once():
    notice = ("notice", 0, {"verdict": STALL.to_dict(), "suspicious": True})
    warning = ("warning", 0, {"verdict": CRASH.to_dict()})
    assert status("running", story(*boots(), warning, warning, notice)).warnings == [CRASH, STALL]
    assert status("running", story(*boots(), notice, ("cleared", 0, {}))).warnings == []
    assert status("stopped", story(*boots(), notice)).warnings == []


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        (f"AlgorithmError: {CRASH.failure_text()}, exit code: 1", "rank-killed"),
        ("AlgorithmError: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "cuda-oom"),
        ("odd", "unknown"),
        (None, "unknown"),
    ],
)
def test_failure_reason_is_the_fallback(reason, cause):
    for events in ([], story(*boots(), fails(0, STALL, restart=True))):
        assert status("failed", events, failure_reason=reason).verdict.cause == cause


def test_another_tools_job_counts_its_interruptions():
    phases = [Phase(name, 0) for name in ("Starting", "Training", "Interrupted", "Starting")]
    result = status("running", [], phases=phases)
    assert (result.attempts, result.phase) == (2, "Starting")


def test_truncated_events_and_those_of_a_later_release_do_no_harm():
    events = story(("verdict", 0, {"verdict": {"cause": "x"}}), ("warning", 0, {}), ("novel", 0, {}), ("phase", 0, {}))
    assert status("completed", events).attempts == 1
