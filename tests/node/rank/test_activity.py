from dataclasses import replace

import pytest

from orchestrator.node.rank.activity import ActivityCounters, was_active

BEFORE = ActivityCounters({1: 100, 2: 0}, {1: 0, 9: 50}, 10, 20, False, {7: 1000}, {8: 0})
SPINNING = {"threads": {1: 200, 2: 0}}
ABSENT = {"in_call": False, "waiting": False, "on_nccl": True, "spins": False}
WAITS_ON_NCCL = {"in_call": False, "waiting": True, "on_nccl": True, "spins": True}
QUEUED_ON_GLOO = {"in_call": False, "waiting": True, "on_nccl": False, "spins": False}


@pytest.mark.parametrize(
    ("change", "situation", "active"),
    [
        ({}, ABSENT, False),
        ({"threads": {1: 101, 2: 0}}, ABSENT, False),  # a loop that polls
        (SPINNING, ABSENT, True),
        ({"children": {1: 0, 9: 80}}, ABSENT, True),
        ({"all_io": 21}, ABSENT, True),
        ({"other_traffic": {8: 1}}, ABSENT, True),
        ({"helper_bytes": 5000}, ABSENT, False),
        ({"helper_bytes": 5_000_000}, ABSENT, True),
        ({"in_disk_wait": True}, ABSENT, True),
        (SPINNING, WAITS_ON_NCCL, False),
        ({"all_io": 900, "threads": {1: 100, 2: 90}}, WAITS_ON_NCCL, False),  # a thread that redraws a progress bar
        ({"peer_traffic": {7: 9000}}, WAITS_ON_NCCL, True),
        ({"peer_traffic": {7: 1100}}, WAITS_ON_NCCL, False),  # NCCL's own keep-alive messages
        ({"peer_traffic": {7: 1100}}, ABSENT, False),
        ({"peer_traffic": {7: 1100}}, QUEUED_ON_GLOO, True),
        ({"other_traffic": {8: 5}}, WAITS_ON_NCCL, False),  # a logger's heartbeat
        ({"all_io": 5_000_000}, {**WAITS_ON_NCCL, "in_call": True}, True),  # a save in the background
        ({"children": {1: 0, 9: 130}}, {**WAITS_ON_NCCL, "in_call": True}, True),  # a server that other ranks ask
        (SPINNING, {**WAITS_ON_NCCL, "spins": False}, True),  # with only Gloo's operations outstanding
        (SPINNING, QUEUED_ON_GLOO, True),
    ],
)
def test_what_counts_as_work(change, situation, active):
    assert was_active(BEFORE, replace(BEFORE, **change), 1, **situation) is active
