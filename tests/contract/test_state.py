import tracemalloc

import pytest

from orchestrator.contract.events import Event
from orchestrator.contract.state import RunState

KINDS = ["started", "phase", "rank", "stepping", "usage", "checkpoint", "uploaded", "resumed", "loaded"]
KINDS += ["notice", "cleared", "warning", "verdict", "ended", "of-a-later-release"]
DATA = {
    "node_rank": 0,
    "phase": "training",
    "rank": 0,
    "pid": 1,
    "cpu": 1,
    "collectives": 1,
    "name": "a",
    "bytes": 1,
    "commit": 1,
    "committed_at": 1,
    "stalled_seconds": 1,
    "suspicious": True,
    "state": "failed",
    "verdict": {"cause": "node-lost", "summary": "algo-2 does not answer"},
}


def events(data):
    return [Event(kind, "run", node, 0, 0, 1, data) for kind in KINDS for node in ("algo-1", "algo-2")]


@pytest.mark.parametrize("value", [None, "text", [1], {"cause": "x"}, -1.5])
def test_a_field_of_the_wrong_type_gives_no_verdict_and_no_error(value):
    state = RunState.of(events(dict.fromkeys(DATA, value)))
    assert (state.leader, len(state.attempts), state.verdict, state.warnings) == ("algo-1", 1, None, [])
    assert state.checkpoint.name == str(value)


def test_without_its_history_the_state_does_not_grow():
    state, sizes = RunState(keep_history=False), []
    tracemalloc.start()
    for _ in range(2):
        for event in events(DATA) * 800:
            state.apply(event)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000  # any one list that grew would add over 100 kB
    assert state.final_verdicts["algo-1"].cause == "node-lost"
