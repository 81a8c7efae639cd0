"""The verdict code on real Flight Recorder data, which record.py took from torch on the rig."""

import gzip
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.stalls import find_stall
from orchestrator.node.rank.monitor import ProcessMonitor
from orchestrator.node.scripts.probe.old_recorder import read_old_record
from orchestrator.node.scripts.probe.positions import read_record
from tests.nccl.record import record_path


def states(release, train, keep_last=0):
    """Every rank as the leader would hear of it, had it been idle for 20 s. `keep_last` plays a record that is full."""
    found = []
    for facts in json.loads(gzip.decompress(record_path(release, train).read_bytes())):
        rank, groups, dump = facts["rank"], facts["groups"], facts["dump"]
        if release in ("2.2", "2.4"):
            record = read_old_record(dump, list(groups), facts["numbers"], groups, rank, has_sent=False)
        else:
            record = read_record({"nccl": dump["entries"][-keep_last:]}, groups, rank, {})
        monitor = ProcessMonitor(0, f"algo-{rank + 1}", Path("/code"), Path(), SimpleNamespace(now=lambda: 0), str)
        status = {"backend": "nccl", "recorded": True, "completed": 5, "counters": 0}
        status |= {"group_size": None, "groups": 0, "pending": False}
        monitor.on_message({"status": {**status, "why_unrecorded": "", "store_port": 0, "has_sent": False}})
        monitor.on_message({**facts["thread"], "held_for": 20, **record})
        state = replace(monitor.state, rank=rank, still_for=20, idle_for=20)
        found.append(RankState.from_dict(json.loads(json.dumps(state.to_dict()))))
    return found


@pytest.mark.parametrize(
    ("release", "train", "strength", "cause", "ranks", "says"),
    [
        ("2.14", "absent.py item", "suspicion", "rank-stalled", [1], "rank 0 waits in all_reduce at absent.py:11"),
        ("2.2", "absent.py item", "suspicion", "rank-stalled", [1], "rank 0 waits in all_reduce at absent.py:11"),
        ("2.4", "absent.py item", "suspicion", "rank-stalled", [1], "rank 0 waits in all_reduce at absent.py:11"),
        ("2.14", "uneven.py absent", "suspicion", "rank-stalled", [1], "waits in all_reduce"),
        ("2.14", "pipeline.py absent", "suspicion", "rank-stalled", [1], "waits in send to rank 1 at pipeline.py:"),
        ("2.14", "pipeline.py absent batch", "suspicion", "rank-stalled", [1], "waits in send to rank 1"),
        ("2.5", "pipeline.py absent batch", "suspicion", "rank-stalled", [1], "waits in send to rank 1"),
        ("2.14", "first.py absent", "suspicion", "rank-stalled", [1], "waits in all_reduce at first.py:"),
        ("2.14", "groups.py absent", "suspicion", "rank-stalled", [3], "ranks 0-2 wait in all_reduce"),
        ("2.14", "groups.py order", "suspicion", "collective-mismatch", [3], "rank 3 on algo-4 waits in all_reduce"),
        ("2.14", "mismatch.py operation", "proof", "collective-mismatch", [0, 1], "broadcast at mismatch.py:14"),
        ("2.2", "mismatch.py operation", "proof", "collective-mismatch", [0, 1], "all_reduce at mismatch.py:16"),
        ("2.8", "mismatch.py gather", "proof", "collective-mismatch", [0, 1], "all_gather of 4 x Float"),
        ("2.14", "coalesced.py size", "proof", "collective-mismatch", [0, 1], "all_reduce of 12 x Float"),
        ("2.14", "uneven.py mismatch", "proof", "collective-mismatch", [0, 1], "called broadcast"),
    ],
)
def test_a_fault_is_named_and_needs_no_extra_time(release, train, strength, cause, ranks, says):
    finding = find_stall(states(release, train))
    assert (finding.strength, finding.verdict.cause, finding.verdict.ranks) == (strength, cause, ranks)
    assert says in finding.verdict.summary
    assert finding.may_end
    assert strength == "proof" or not finding.may_be_work


@pytest.mark.parametrize(
    ("release", "train"),
    [
        ("2.14", "overlap.py"),
        ("2.5", "overlap.py"),
        ("2.8", "overlap.py"),
        ("2.14", "slow_gpu.py"),
        ("2.2", "slow_gpu.py"),
        ("2.14", "uneven_batches.py"),
        ("2.5", "uneven_batches.py"),
    ],
)
def test_long_gpu_work_is_never_proof_and_blames_nobody(release, train):
    finding = find_stall(states(release, train))
    assert (finding.strength, finding.may_be_work, finding.verdict.ranks) == ("suspicion", True, [])


def test_the_members_of_a_block_that_has_completed_are_no_wait():
    _, last = states("2.14", "uneven.py absent")
    assert last.positions
    assert not last.waiting


def test_two_ranks_that_both_receive_are_both_named_but_only_in_time():
    finding = find_stall(states("2.14", "pipeline.py deadlock"))
    assert (finding.verdict.cause, finding.verdict.ranks, finding.may_be_work) == ("collective-mismatch", [0, 1], True)


@pytest.mark.parametrize("keep_last", range(2, 12))
def test_a_record_that_has_lost_its_beginning_gives_the_same_culprit(keep_last):
    assert find_stall(states("2.14", "pipeline.py absent batch", keep_last)).verdict.ranks == [1]
    assert find_stall(states("2.14", "overlap.py", keep_last)).may_be_work
