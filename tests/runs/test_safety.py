import pytest

from orchestrator.backends.base import Description, Phase
from orchestrator.contract.events import Event
from orchestrator.contract.state import RunState
from orchestrator.runs.safety import unsaved_work, unsynced_checkpoints

HOUR = 3600


def history(*saves, phase="training"):
    events = [Event("checkpoint", "run", node, 0, 0, time, {"name": name}) for node, name, time in saves]
    phases = [Event("phase", "run", "algo-1", 0, 0, 1, {"phase": name}) for name in ("training", phase)]
    return RunState.of([*phases, *events])


def running(spot=True, since=0):
    return Description(
        "run", "running", 0, phases=[Phase("Training", since)], request={"EnableManagedSpotTraining": spot}
    )


def test_a_spot_job_that_has_long_saved_nothing_is_warned_of():
    assert "1h with no checkpoint" in unsaved_work(running(), history(), {}, HOUR + 1).summary
    assert "2h with no new" in unsaved_work(running(), history(("algo-1", "a", HOUR)), {}, 3 * HOUR).summary
    assert unsaved_work(running(), RunState(), {}, HOUR).cause == "no-checkpoint"


@pytest.mark.parametrize(
    ("description", "events", "stored"),
    [
        (running(spot=False), history(), {}),
        (running(since=HOUR - 60), history(), {}),
        (running(), history(("algo-1", "a", HOUR - 60)), {}),
        (running(), history(phase="finalize"), {}),
        (running(), RunState(), {"a": HOUR - 60}),
    ],
)
def test_other_jobs_are_not(description, events, stored):
    assert unsaved_work(description, events, stored, HOUR) is None


@pytest.mark.parametrize(
    ("saves", "stored", "nodes"),
    [
        ([("algo-1", "last.pt", 1000)], {}, ["algo-1"]),
        ([("algo-1", "last.pt", 1000)], {"last.pt": 1010}, None),
        ([("algo-1", "last.pt", 1000), ("algo-1", "last.pt", 2000)], {"last.pt": 1010}, ["algo-1"]),
        ([("algo-1", "last.pt", HOUR - 10)], {}, None),
        ([("algo-1", "1.pt", 1000), ("algo-1", "2.pt", HOUR - 10)], {"2.pt": HOUR - 5}, None),
        ([("algo-1", "step-5", 1000), ("algo-2", "step-5/rng_1", 1000)], {"step-5/model/0": 1010}, ["algo-2"]),
        ([("algo-1", ".", 1000)], {"model.pt": 1010}, None),
        ([("algo-1", ".", 1000)], {".orchestrator/state.json": 1010}, ["algo-1"]),
        ([("algo-1", "step-5", 1000)], {".orchestrator/manifests/00000005.json": 1010}, None),
        ([("algo-1", "step-5", 1000)], {".orchestrator/manifests/00000004.json": 500}, ["algo-1"]),
    ],
)
def test_checkpoints_that_do_not_reach_the_store(saves, stored, nodes):
    warning = unsynced_checkpoints(history(*saves), stored, HOUR)
    assert (warning and warning.nodes) == nodes


@pytest.mark.parametrize(("commit", "time", "warns"), [(5, 1010, False), (4, 1010, True), (5, 900, True)])
def test_the_leaders_event_that_a_commit_was_uploaded_is_enough(commit, time, warns):
    saved = Event("checkpoint", "run", "algo-1", 0, 0, 1000, {"name": "last.pt", "commit": 5})
    uploaded = Event("uploaded", "run", "algo-1", 0, 0, time, {"name": "last.pt", "commit": commit})
    assert bool(unsynced_checkpoints(RunState.of([saved, uploaded]), {}, HOUR)) == warns
