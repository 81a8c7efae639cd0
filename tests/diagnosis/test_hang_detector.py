"""The hang detector over time: when it gives a notice, and when it ends an attempt."""

import random
from dataclasses import replace

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.efficiency import StragglerDetector, idle_gpus
from orchestrator.diagnosis.hang_detector import HangDetector
from orchestrator.diagnosis.silence import Contact, node_lost
from tests.support.ranks import rank, waiting

HEARD = {"algo-1": Contact(), "algo-2": Contact()}


def play(scene, hang_timeout=60, seconds=400):
    """Check once a second, and return the seconds of the notices and of the end, with the verdict."""
    detector = HangDetector(4, hang_timeout, lambda hosts: Verdict("node-lost", "", nodes=hosts), now=0)
    notices = []
    for now in range(seconds):
        ranks, contacts = scene(now)
        result = detector.check(ranks, contacts, now)
        notices += [now] if result.notice else []
        if result.verdict or result.done:
            return notices, now, result.verdict
    return notices, None, None


def stalled(now, **absent):
    times = {"still_for": now, "idle_for": now}
    return [*waiting([0, 1, 2], **times), rank(3, **{**times, **absent})]


def test_suspicion_is_reported_soon_and_ended_at_the_timeout():
    notices, end, verdict = play(lambda now: (stalled(now), HEARD))
    assert (notices, end, verdict.cause) == ([7], 60, "rank-stalled")


def test_with_the_timeout_off_suspicion_is_only_reported():
    assert play(lambda now: (stalled(now), HEARD), hang_timeout=None, seconds=4000) == ([7], None, None)


def test_work_is_reported_once_and_never_ended():
    assert play(lambda now: (stalled(now % 100, idle_for=0), HEARD)) == ([12], None, None)


def test_any_sign_of_life_starts_the_timeout_again():
    assert play(lambda now: (stalled(now, idle_for=now % 50), HEARD))[1] is None


def test_ranks_whose_samples_lag_behind_the_exit_of_the_one_they_waited_for_are_not_ended():
    def scene(now):
        ranks = stalled(now, idle_for=0)
        exited = [rank(number, finished=True, exit_code=0, positions=None) for number in range(4)]
        return ranks if now < 100 else [*ranks[:3], exited[3]] if now < 102 else exited, HEARD

    assert play(scene)[1:] == (102, None)


def test_proof_must_hold_over_two_samples():
    mismatch = [*waiting([0, 1, 2]), *waiting([3], operation="broadcast")]
    flowing = [rank(number, still_for=0, idle_for=None) for number in range(4)]
    assert play(lambda now: (mismatch if now % 2 else flowing, HEARD))[1] is None
    assert play(lambda now: (mismatch, HEARD))[1] == 2


def all_wait_on_nccl(now, **facts):
    return waiting(range(4), backend="nccl", still_for=now, idle_for=now, **facts), HEARD


def test_ranks_that_all_wait_on_nccl_get_two_minutes_unless_it_is_their_first_collective():
    notices, end, verdict = play(all_wait_on_nccl, hang_timeout=10)
    assert (notices, end, verdict.ranks) == ([12, 60], 120, [])
    assert play(all_wait_on_nccl, hang_timeout=300)[1] == 300
    assert play(all_wait_on_nccl, hang_timeout=None)[1] is None
    assert play(lambda now: all_wait_on_nccl(now, completed=0), hang_timeout=10)[1] == 10


def test_a_job_in_which_nobody_waits_is_reported_ever_more_rarely_and_never_ended():
    def scene(now):
        return [rank(number, still_for=now, idle_for=now) for number in range(4)], HEARD

    assert play(scene, hang_timeout=10) == ([20, 40, 80, 160, 320], None, None)
    assert play(lambda now: scene(now % 30), hang_timeout=10) == ([20], None, None)


def test_torchs_timeout_never_blames_the_rank_that_reports_it():
    blind = {"recorded": False, "positions": None, "idle_for": 0}
    timed_out = rank(0, cause="collective-timeout", error="was killed by SIGABRT: Watchdog caught", **blind)
    others = [rank(1, **blind), rank(2, **blind), rank(3, **{**blind, "idle_for": 600})]
    verdict = play(lambda now: ([timed_out, *others], HEARD))[2]
    assert (verdict.cause, verdict.ranks) == ("rank-stalled", [3])
    assert play(lambda now: ([replace(timed_out, rank=number) for number in range(4)], HEARD))[2].ranks == []


def test_a_crash_that_a_script_may_survive_ends_nothing_until_another_rank_has_failed():
    caught = rank(3, cause="cuda-oom", error="raised OutOfMemoryError", left=True, idle_for=0)
    assert play(lambda now: ([*waiting([0, 1, 2]), caught], HEARD))[1] is None
    echo = rank(0, cause="peer-lost", error="raised RuntimeError: Connection closed by peer")
    assert play(lambda now: ([echo, *waiting([1, 2]), caught], HEARD))[2].ranks == [3]


def test_the_rank_that_gloo_aborts_for_a_size_is_blamed_only_if_the_others_agree():
    def culprits(*sizes, members=None):
        error = "was killed by SIGABRT: op.preamble.length <= op.nbytes. 64 vs 32"
        ranks = [rank(0, cause="collective-mismatch", error=error, positions=None)]
        for number, size in enumerate(sizes, 1):
            state = rank(
                number, cause="peer-lost", **({"group": "pair", "members": members} if members and number == 1 else {})
            )
            state.positions = [replace(state.positions[0], recent=["barrier", f"all_reduce of {size} x Float"])]
            ranks.append(state)
        return play(lambda now: (ranks, HEARD))[2].ranks

    assert culprits(16, 16, 16) == [0]
    assert culprits(8, 16, 8) == [2]
    assert culprits(16) == culprits(16, 4, 4, members=[[0, 2, 1]]) == [0, 1]


def test_a_call_that_is_too_small_for_the_message_that_gloo_refused_is_not_blamed():
    error = "was killed by SIGABRT: op.preamble.length <= op.nbytes. 280000 vs 140000"
    ranks = [rank(0, cause="collective-mismatch", error=error, positions=None)]
    for number in (1, 2, 3):
        ranks.append(state := rank(number, cause="peer-lost"))
        state.positions = [replace(state.positions[0], recent=["all_reduce of 24 x Float"])]
    pair = {"group": "pair", "members": [[0, 2, 1]], "latest": False, "recent": ["all_gather of 70000 x Float"]}
    ranks[1].positions.append(replace(ranks[1].positions[0], **pair))
    assert play(lambda now: (ranks, HEARD))[2].ranks == [0, 1]


def test_a_clash_below_a_second_launcher_gets_the_fix_for_that():
    clash = rank(1, cause="port-in-use", error="raised DistNetworkError: EADDRINUSE", launcher="torchrun")
    verdict = play(lambda now: ([rank(0), clash, rank(2), rank(3)], HEARD))[2]
    assert verdict.cause == "launcher-conflict"
    assert "launcher: script" in verdict.advice


def test_the_first_real_error_wins_over_a_secondary_one_that_came_sooner():
    def scene(now):
        ranks = [rank(number) for number in range(4)]
        ranks[0] = rank(0, cause="peer-lost", error="raised RuntimeError: Connection closed by peer")
        if now >= 4:
            ranks[3] = rank(3, cause="user-exception", error="raised KeyError: 'x'")
        return ranks, HEARD

    verdict = play(scene)[2]
    assert verdict.summary == "rank 3 on algo-2 raised KeyError at data.py:7: 'x'"


def test_secondary_errors_alone_end_the_job_as_what_they_are():
    ranks = [rank(0, cause="peer-lost", error="raised RuntimeError: closed"), rank(1), rank(2), rank(3)]
    _, end, verdict = play(lambda now: (ranks, HEARD))
    assert (end, verdict.cause) == (6, "peer-lost")


def test_a_silent_node_is_not_ended_while_the_ranks_work():
    def scene(idle_for):
        return lambda now: ([*waiting([0]), rank(1, idle_for=idle_for)], {"algo-2": Contact(now)})

    assert play(scene(None)) == ([7], None, None)
    assert play(scene(20))[:2] == ([7], 60)


def test_ranks_get_the_whole_timeout_again_after_a_node_comes_back():
    assert play(lambda now: (stalled(now), {"algo-2": Contact(now if now < 50 else 0)}))[1] == 49 + 60


def test_a_rank_that_hangs_on_its_way_out_does_not_hold_up_a_finished_job():
    def scene(now):
        return [
            rank(number, finished=True, exit_code=None if number else 0, idle_for=now) for number in range(4)
        ], HEARD

    assert play(scene) == ([12], 60, None)
    assert play(lambda now: scene(0), seconds=2000) == ([12], 1800, None)  # as when it spins


def test_ranks_that_never_start_are_not_waited_for_without_end():
    notices, end, verdict = play(lambda now: ([rank(0), rank(1)], HEARD))
    assert (notices, end, verdict.cause, verdict.nodes) == ([180], 240, "rendezvous-timeout", ["algo-2"])


def test_a_leader_that_reaches_nobody_blames_itself():
    facts = {"hosts": ["a", "b", "c"], "procs": 2, "observer": "a", "observer_is_cut_off": False}
    assert node_lost(["b", "c"], False, **facts).ranks == [0, 1]
    assert node_lost(["c"], False, **facts).ranks == [4, 5]


def search_for_straggler(shares_at, seed, seconds):
    chance, search = random.Random(seed), StragglerDetector()
    ranks = [rank(number) for number in range(4)]
    for now in range(seconds):
        shares, moving = shares_at(now)
        ranks = [
            replace(
                state,
                completed=state.completed + moving,
                looks=state.looks + 8,
                waits=state.waits + sum(chance.random() < share for _ in range(8)),
            )
            for state, share in zip(ranks, shares, strict=True)
        ]
        if verdict := search.check(ranks):
            return verdict
    return None


def test_a_straggler_is_named_with_its_cost_and_a_balanced_job_has_none():
    for seed in range(3):
        assert search_for_straggler(lambda now: ([0.5] * 4, 1), seed, 3600) is None
        validating = lambda now: ([0, 1, 1, 1], 0) if now % 100 < 40 else ([0.2] * 4, 1)  # noqa: E731
        assert search_for_straggler(validating, seed, 1000) is None
        verdict = search_for_straggler(lambda now: ([0.6, 0.6, 0.1, 0.6], 1), seed, 60)
        assert verdict.ranks == [2]
        assert 35 <= int(verdict.summary.partition("spend ")[2][:2]) <= 65


def test_gpus_are_called_idle_only_for_most_of_a_long_enough_run():
    assert "75%" in idle_gpus("algo-1", [(300, 0.0), (100, 0.9)]).summary
    assert idle_gpus("algo-1", [(100, 0.0), (300, 0.9)]) is None
    assert idle_gpus("algo-1", [(60, 0.0)]) is None
