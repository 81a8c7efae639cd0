from dataclasses import replace

import pytest

from orchestrator.contract.events import Event
from orchestrator.contract.plan import Plan
from orchestrator.contract.state import RunState
from orchestrator.contract.verdict import Verdict
from orchestrator.drill.faults import FAULTS
from orchestrator.drill.judging import TrialRecord, is_due, judge, last_training, single_checkpoint_warning

KILLED = Verdict("rank-killed", "rank 1 on algo-2 was killed", [1], ["algo-2"])
BROKEN = Verdict("user-exception", "rank 0 on algo-1 raised KeyError: 'epoch'", [0], ["algo-1"])
PLAN = Plan(["train.py"], resume_from="last*.pt", resume_args=["--resume", "${checkpoint}"])
INJECTED_AT = 5.5


def event(kind, time, **data):
    return Event(kind, "run", "algo-1", 0, 0, time, data)


def training_in(events):
    return last_training(RunState.of(events))


def attempt(start, epochs, *, saves=True, collectives=10, pace=1.0, ends=True, resumed=False):
    events = [event("resumed", start - 2, checkpoint="last.pt")] if resumed else []
    events += [event("phase", start - 2, phase="training"), event("stepping", start)]
    for epoch in range(1, epochs + 1):
        events += [event("checkpoint", start + epoch * pace, name="model.pt", commit=epoch)] if saves else []
        events += [event("usage", start + epoch * pace, collectives=epoch * collectives)]
    return events + ([event("phase", start + epochs * pace, phase="artifacts")] if ends else [])


def trial(recovery, *, fault="kill-rank", plan=PLAN, failure=None, **script):
    events = [*attempt(0, 5, ends=False, **script), event("verdict", 6, verdict=KILLED.to_dict()), *recovery]
    baseline = training_in(attempt(0, 10, **script))
    stored = ["model.pt"] if script.get("saves", True) else []
    return judge(fault, TrialRecord(["run"], events, INJECTED_AT, stored, not failure, failure), baseline, plan)


def test_a_job_that_resumes():
    result = trial(attempt(10, 5, resumed=True))
    assert (result.outcome, result.checkpoint, result.verdict, result.advice) == ("resumed", "last.pt", KILLED, [])
    assert (result.noticed_seconds, result.lost_seconds, result.passed) == (0.5, 5, True)


def test_load_on_the_machine_does_not_change_the_finding():
    assert trial(attempt(10, 5, resumed=True, pace=3)).outcome == "resumed"
    assert trial(attempt(10, 10, resumed=True, pace=0.3)).outcome == "started-over"


@pytest.mark.parametrize(("epochs", "outcome"), [(5, "resumed"), (10, "started-over")])
def test_without_collectives_the_time_decides(epochs, outcome):
    assert trial(attempt(10, epochs, resumed=True, collectives=0), collectives=0).outcome == outcome


@pytest.mark.parametrize(
    ("result", "advice"),
    [
        (trial(attempt(10, 10, saves=False), saves=False), "saved no checkpoint"),
        (trial([], failure=KILLED, saves=False), "saved no checkpoint"),
        (trial(attempt(10, 10, resumed=True)), "was given `--resume ${checkpoint}`"),
        (trial(attempt(10, 10, resumed=True), plan=Plan(["train.py"])), "resume: {from"),
        (trial(attempt(10, 10)), "the script writes model.pt"),
        (trial([*attempt(10, 5, resumed=True), event("loaded", 15, read=False)]), "never read the checkpoint"),
        (trial(attempt(10, 10), fault="spot", plan=replace(PLAN, checkpoint_sync="off")), "sync is off"),
        (trial(attempt(10, 10), plan=replace(PLAN, checkpoint_sync="off")), "the script writes model.pt"),
    ],
)
def test_each_way_of_starting_over_has_its_own_advice(result, advice):
    assert (result.outcome, result.passed, result.checkpoint) == ("started-over", False, None)
    assert advice in result.advice[0]


def test_a_script_that_cannot_load_its_own_checkpoint():
    result = trial(attempt(10, 0, resumed=True), failure=BROKEN)
    assert (result.outcome, result.verdict) == ("failed", KILLED) and "KeyError" in result.advice[0]


def test_a_fault_that_came_too_late_proves_nothing():
    events = attempt(0, 5)
    result = judge("stop", TrialRecord(["run"], events, INJECTED_AT, completed=True), training_in(events), PLAN)
    assert (result.outcome, result.passed) == ("missed", False)


@pytest.mark.parametrize(
    "result",
    [
        trial([event("resumed", 8, checkpoint=".", at="finalize")]),
        trial([*attempt(10, 0, resumed=True), event("usage", 11, collectives=30)]),
        trial(attempt(10, 1, resumed=True, collectives=4)),
        trial(attempt(10, 0, resumed=True), collectives=0),
    ],
    ids=["only finalize ran", "nothing saved", "only the closing save", "no collectives to count"],
)
def test_a_resume_with_no_training_left_proves_nothing(result):
    assert (result.outcome, result.passed) == ("missed", False)


@pytest.mark.parametrize(("epochs", "outcome"), [(5, "resumed"), (10, "started-over")])
def test_reading_the_checkpoint_is_not_enough(epochs, outcome):
    assert trial([*attempt(10, epochs, resumed=True), event("loaded", 11, read=True)]).outcome == outcome


def test_the_exact_checkpoint_is_named_where_the_script_is_given_the_folder():
    assert trial([event("resumed", 8, checkpoint=".", name="step-5"), *attempt(10, 5)]).checkpoint == "step-5"


def test_a_fault_that_takes_the_disks_waits_for_the_upload():
    baseline = training_in([*attempt(0, 10), event("uploaded", 11, commit=10)])

    def is_due_after(commit):
        training = training_in([*attempt(0, 6, ends=False), event("uploaded", 6, commit=commit)])
        return is_due(baseline, training, 0.5, 99), is_due(baseline, training, 0.5, 99, in_store=True)

    assert (is_due_after(3), is_due_after(4)) == ((True, False), (True, True))


@pytest.mark.parametrize(
    ("names", "left", "settings", "warned"),
    [
        (["1.pt", "2.pt"], {"2.pt": 100, "log": 5}, {}, True),
        (["1.pt", "2.pt"], {"1.pt": 100, "2.pt": 100}, {}, False),
        (["1.pt", "2.pt"], {"2.pt": 100}, {"checkpoint_sync": "agent"}, False),
        (["1.pt", "2.pt"], {}, {}, False),
        (["1"], {"1/model": 100}, {}, False),
        (["last", "last"], {"last/model": 50, "last/optimizer": 50}, {}, True),
        ([".", "."], {"model-1": 50, "optimizer-1": 50, "model-2": 50, "optimizer-2": 50}, {}, False),
        (["last.pt", "last.pt"], {"last.pt": 100}, {}, False),
        (["last.pt", "last.pt"], {"last.pt": 100}, {"checkpoint_guard": False}, True),
    ],
)
def test_keeping_one_checkpoint_is_flagged_where_the_sync_could_lose_it(names, left, settings, warned):
    saves = [event("checkpoint", 1, name=name, bytes=100) for name in names]
    baseline = training_in([event("phase", 0, phase="training"), *saves])
    assert bool(single_checkpoint_warning(baseline, left, replace(PLAN, **settings))) == warned


def test_a_job_that_fails_before_the_fault_is_told_so():
    record = TrialRecord(["run"], attempt(0, 1), failure=BROKEN)
    assert "before the fault" in judge("stop", record, training_in(attempt(0, 10)), PLAN).advice[0]


def test_the_fault_is_injected_half_way_by_checkpoints_or_else_by_time():
    saving, plain = training_in(attempt(0, 10)), training_in(attempt(0, 10, saves=False))
    assert [is_due(saving, training_in(attempt(0, done, ends=False)), 0.5, 99) for done in (3, 4)] == [False, True]
    assert [is_due(plain, training_in(attempt(0, 0, ends=False)), 0.5, now) for now in (4, 5)] == [False, True]


def test_a_hang_needs_someone_to_wait():
    assert [name for name, fault in FAULTS.items() if fault.reason_to_skip(1, 2)] == ["freeze-node"]
    assert [name for name, fault in FAULTS.items() if fault.reason_to_skip(1, 1)] == ["stall-rank", "freeze-node"]
