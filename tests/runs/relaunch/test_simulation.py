"""Seeded schedules of faults, events and deciders. `tests/support/relaunching.py` has what must hold of each."""

from dataclasses import replace

import pytest

from orchestrator.backends.sagemaker.control import SageMakerControl
from orchestrator.runs.relaunch import decider, decision, spending
from tests.support.relaunching import play

SITUATIONS = [
    *("node-lost", "killed", "gpu-fault", "internal-error", "capacity", "max_runtime", "max_wait", "user-code"),
    *("fallback", "out of budget", "stop during a claim", "Stopped by console", "restart notified", "run completed"),
]


def test_every_promise_holds():
    problems, seen = play(range(400))
    assert problems == []
    assert [situation for situation in SITUATIONS if not seen[situation]] == []


@pytest.mark.heavy  # only for its time
@pytest.mark.thorough(brief=0)
@pytest.mark.parametrize("first", range(400, 6400, 1000))
def test_and_over_thousands_of_schedules(first):
    assert play(range(first, first + 1000))[0] == []


def writes_blindly(control, contents, version):
    control._aws.client("s3").put_object(Bucket="bucket", Key=control._location.split("/", 3)[3], Body=contents)
    control._aws.client("s3").put_object(Bucket="bucket", Key=control._open_marker.split("/", 3)[3], Body=b"")
    return True


def ignores_the_stop(manifest, live, *others):
    return decision.decide(manifest if live else replace(manifest, stop_requested=None), live, *others)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "problem"),
    [
        (SageMakerControl, "write", writes_blindly, ("forgotten", "end changed", "messages were sent")),
        (decider, "decide", ignores_the_stop, ("after the stop",)),
        (spending, "ENDING_SECONDS", 0, ("over the budget",)),
        (SageMakerControl, "release_pool", lambda *_: None, ("warm pool outlived",)),
    ],
    ids=["no conditional writes", "no stop marker", "no reserve", "no release"],
)
def test_the_schedules_catch_a_broken_decider(monkeypatch, owner, name, broken, problem):
    monkeypatch.setattr(owner, name, broken)
    assert any(words in found for seed in range(400) for found in play([seed])[0] for words in problem)
