"""Seeded schedules of a sweep, with the function's own handler, lost and repeated events, and deciders that die."""

import contextlib
import io
import os
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from orchestrator.backends.sagemaker import SageMakerBackend
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.relaunch import SWEEP_TAG, manifest_uri
from orchestrator.job.request.build import build_policy, build_request
from orchestrator.job.request.submission import SweepPlace
from orchestrator.job.spec.model import Job
from orchestrator.runs.experiments.sweep import Sweep
from orchestrator.runs.relaunch import decider, decision, function
from orchestrator.runs.relaunch.jobs import ManifestJobs
from orchestrator.runs.relaunch.manifest import End, Refusal, RunManifest
from tests.support.aws.virtual import START, VirtualAccount, refusal
from tests.support.relaunching import TARGET

RUNS = 5


def play(seed):
    """Return the seed's broken promises."""
    dice, problems, stopped = random.Random(seed), [], []
    random.seed(seed)
    account = VirtualAccount(dice)
    clock, parallel, quota = account.clock, dice.choice([1, 2, 3]), dice.choice([1, 2, 9])
    account.work, account.save_every, account.fault_rate = 200, 1e9, dice.choice([0, 0.2])
    keys = {"name": "lr", "train": "train.py", "instance": "ml.g5.xlarge", "tags": {SWEEP_TAG: "lr"}}
    job = Job.model_validate(keys | {"relaunch": dice.choice([0, 1])})
    locations = [manifest_uri(TARGET.bucket, f"lr-{number}") for number in range(1, RUNS + 1)]
    for number, location in enumerate(locations, 1):
        request = build_request(job, TARGET, f"lr-{number}", f"{number:06}", {})
        policy = replace(build_policy(job, TARGET, [(job, request)]), sweep=SweepPlace("lr", number, parallel))
        account.put_object(
            "", location.split("/", 3)[3], RunManifest(f"lr-{number}", START, policy, "us-east-1").to_json()
        )
        account.put_object("", f"orchestrator/manifests/open/lr-{number}", b"")
    for trouble in ("throttle", "error", "lose", "die"):
        account.trouble[trouble] = dice.choice([0, 0, 0.02])

    def sweep():
        backend = SageMakerBackend(TARGET.region)
        return Sweep("lr", "sagemaker", backend, [ManifestJobs(one, "sagemaker", backend) for one in locations])

    def on_create(new):
        live = sum(not one.ended for one in account.jobs.values())
        if live >= quota:
            raise refusal("ResourceLimitExceeded", "The limit 'x' is 9 Instances, and a request delta of 1 Instances.")
        problems.extend(["more than parallel"] * (live >= parallel) + ["started after the stop"] * len(stopped))

    def invoke(event):
        with contextlib.suppress(OrchestratorError, RuntimeError):
            function.handler(event)

    def on_end(ended):
        for _ in range(dice.choice([0, 1, 2])):
            clock.spawn(lambda: invoke({"detail": {"TrainingJobName": ended.name}}), dice.uniform(0, 2))

    def timer():
        while any("/open/" in key for key in account.objects):
            clock.spawn(lambda: invoke({}))
            clock.spawn(sweep().supervise, dice.uniform(0, 2))
            clock.sleep(300)

    def stop():
        in_turn = contextlib.nullcontext(SimpleNamespace(map=map))  # the clock knows only its own threads
        with contextlib.suppress(OrchestratorError), patch(f"{Sweep.__module__}.ThreadPoolExecutor", lambda _: in_turn):
            sweep().stop()
            stopped.append(clock.now)

    account.on_create, account.on_end, is_stopped = on_create, on_end, dice.random() < 0.3
    clock.spawn(timer)
    if is_stopped:
        clock.spawn(stop, dice.uniform(0, 1200))
    variables = {"AWS_REGION": TARGET.region, function.BUCKET_VARIABLE: TARGET.bucket}
    with account.installed(), patch.dict(os.environ, variables), contextlib.redirect_stdout(io.StringIO()):
        problems += ["it never ended"] * (not clock.run(START + 86400))
    firsts = [name for name in account.jobs if "job" not in name]
    if firsts != sorted(firsts) or not (is_stopped or len(firsts) == RUNS):
        problems.append(f"its runs were {firsts}")
    return [f"seed {seed}: {problem}" for problem in problems]


@pytest.mark.thorough(brief=1)
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.heavy)], ids=["few", "many"]
)
def test_each_run_starts_in_its_turn_and_never_too_many_at_once(seeds):
    assert [problem for seed in seeds for problem in play(seed)] == []


def test_the_schedules_catch_a_decider_that_ignores_the_queue(monkeypatch):
    monkeypatch.setattr(decider, "decide", lambda manifest, live, now, queue: decision.decide(manifest, live, now))
    assert any("more than parallel" in problem for seed in range(40) for problem in play(seed))


def test_a_wait_for_quota_does_not_run_out_while_the_sweep_itself_may_be_using_it():
    job = Job.model_validate({"name": "lr", "train": "train.py", "instance": "ml.g5.xlarge"})
    policy = replace(
        build_policy(job, TARGET, [(job, build_request(job, TARGET, "lr-2", "0", {}))]), sweep=SweepPlace("lr", 2, 5)
    )
    day, now = 86400, START + 10 * 86400
    manifest = RunManifest("lr-2", START, policy, refusal=Refusal("quota-in-use", "", 0, START, now - 100, START))
    for queue, kind in [
        (decision.Queue(1), decision.CreateJob),
        (decision.Queue(moved=now - day / 2), decision.CreateJob),
        (decision.Queue(moved=now - 2 * day), End),
    ]:
        assert isinstance(decision.decide(manifest, None, now, queue), kind)
