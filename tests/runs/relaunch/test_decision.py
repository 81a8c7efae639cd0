"""The relaunch policy, case by case."""

import json
from dataclasses import replace

import pytest

from orchestrator.backends.base import Description, Phase
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.relaunch import MAX_JOBS, job_name, may_be_later_job
from orchestrator.contract.verdict import Verdict
from orchestrator.job.checks.fallbacks import fallback_jobs
from orchestrator.job.request.build import build_policy, build_request
from orchestrator.job.spec.model import Job
from orchestrator.runs.relaunch.decision import CreateJob, StopJob, Wait, decide
from orchestrator.runs.relaunch.endings import reason_of
from orchestrator.runs.relaunch.manifest import Claim, End, Ending, JobRecord, Refusal, RunManifest
from orchestrator.runs.relaunch.spending import most_dollars
from tests.support.jobs import TARGET

PRICES = {"ml.g5.xlarge": 1.0, "ml.g5.12xlarge": 5.0}
NOW = 100_000
FALLBACK = {"fallback": [{"spot": False}, {"instance": "ml.g5.12xlarge"}]}


def run(*endings, relaunch=3, **keys):
    """A manifest whose jobs have just ended: each is a reason, or a map of an Ending's fields and `choice`."""
    job = Job.model_validate(
        {"name": "a", "train": "a.py", "instance": "ml.g5.xlarge", "nodes": 2, "relaunch": relaunch} | keys
    )
    choices = [(one, build_request(one, TARGET, "run", "abcdef012", {})) for one in (job, *fallback_jobs(job))]
    records = []
    for number, ending in enumerate(endings, 1):
        fields = {"state": "failed", "time": NOW, "dollars_per_hour": 2.0}
        fields |= ending if isinstance(ending, dict) else {"reason": ending}
        claim = Claim(NOW, fields.pop("choice", 0), fields.pop("limited", False))
        records.append(JobRecord(job_name("run", "abcdef012", number), claim, ending=Ending(**fields)))
    return RunManifest("run", NOW, build_policy(job, TARGET, choices), "us-east-1", PRICES, records)


def limit_of(manifest):
    return decide(manifest, None, NOW).request["StoppingCondition"]["MaxRuntimeInSeconds"]


def job(state, *phases, request=None, **fields):
    steps = [Phase(name, start) for name, start in phases]
    return Description("run", state, 0, phases=steps, request=request or {}, **fields)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("CapacityError: Unable to provision requested ML compute capacity.", "capacity"),
        ("InsufficientCapacityError: none", "capacity"),
        ("InternalServerError: We encountered an internal error.", "internal-error"),
        ("AlgorithmError: [node-lost] algo-2 stopped answering, exit code: 1", "node-lost"),
        ("AlgorithmError: [gpu-fault] rank 3 on algo-1: Xid 79, exit code: 1", "gpu-fault"),
        ("AlgorithmError: , exit code: 137", "node-lost"),
        ("AlgorithmError: , exit code: 127", "unknown"),
        ("AlgorithmError: [user-exception] rank 0 on algo-1: CapacityError: x, exit code: 1", "user-exception"),
        ("AlgorithmError: [capacity] rank 0 on algo-1: its own call failed, exit code: 1", "user-exception"),
        ("ClientError: Please use an instance type with more memory", "unknown"),
        (None, "unknown"),
    ],
)
def test_why_a_job_failed(text, reason):
    assert reason_of(job("failed", failure_reason=text)) == reason


def test_the_agents_verdict_goes_before_sagemakers_reason():
    failed = job("failed", failure_reason="InternalServerError: We encountered an internal error.")
    assert reason_of(failed, Verdict("cuda-oom", "rank 0 ran out of memory")) == "cuda-oom"


def test_a_repair_that_failed_is_a_hardware_fault():
    phases = [Phase("Training", 0), Phase("Starting", 5, "Repairing training cluster due to hardware failure")]
    assert reason_of(replace(job("failed", failure_reason="?"), phases=[*phases, Phase("Failed", 9)])) == "gpu-fault"


@pytest.mark.parametrize(
    ("keys", "stopped_at", "timed_out", "reason"),
    [
        ({}, 1799, None, "user"),
        ({}, 1800, None, "capacity"),
        ({"instance": "ml.m5.large"}, 9000, None, "user"),  # SageMaker keeps no limit for these
        ({"training_plan": "plan"}, 9000, None, "user"),
        ({"spot": True}, 9000, 8400, "capacity"),
        ({"spot": True}, 9000, 2000, "user"),  # that decider died before it could stop the job
    ],
)
def test_a_stop_is_the_users_unless_it_is_known_to_be_for_waiting(keys, stopped_at, timed_out, reason):
    request = run(max_pending="30m", **keys).policy.choices[0].request
    stopped = job("stopped", ("Pending", 0), ("Stopping", stopped_at), request=request, stop_reason="user")
    assert reason_of(stopped, None, timed_out) == reason


@pytest.mark.parametrize("reason", ["node-lost", "gpu-fault", "capacity", "internal-error", "max_wait"])
def test_what_is_relaunched_by_default(reason):
    assert decide(run(reason), None, NOW).request["TrainingJobName"] == "run-job2-abcdef"
    assert isinstance(decide(run(reason, relaunch={"when": []}), None, NOW), End)
    assert isinstance(decide(run(reason, relaunch=0, budget=9), None, NOW), End)


@pytest.mark.parametrize("reason", [None, "user", "max_runtime", "user-exception", "cuda-oom", "unknown"])
def test_what_is_not(reason):
    assert isinstance(decide(run(reason), None, NOW), End)


def test_times_counts_new_jobs_since_the_last_new_checkpoint():
    saved = {"reason": "node-lost", "made_progress": True}
    assert isinstance(decide(run(*["node-lost"] * 3), None, NOW), CreateJob)
    assert "3 new jobs in a row" in decide(run(*["node-lost"] * 4), None, NOW).explanation
    assert "3 new jobs in a row" in decide(run(saved, saved, *["node-lost"] * 3), None, NOW).explanation
    assert isinstance(decide(run(*["node-lost"] * 3, saved, *["node-lost"] * 2), None, NOW), CreateJob)
    assert "at most 100" in decide(run(*[saved] * MAX_JOBS), None, NOW).explanation


def test_fallbacks_are_added_in_turn_and_only_for_want_of_capacity():
    def asked(*endings):
        request = decide(run(*endings, spot=True, relaunch=FALLBACK), None, NOW).request
        is_spot = request.get("EnableManagedSpotTraining", False)
        assert ("MaxWaitTimeInSeconds" in request["StoppingCondition"]) == is_spot
        return request["ResourceConfig"]["InstanceType"], is_spot

    assert asked("node-lost") == ("ml.g5.xlarge", True)
    assert asked("max_wait") == asked("max_wait", {"reason": "node-lost", "choice": 1}) == ("ml.g5.xlarge", False)
    assert asked({"reason": "capacity", "choice": 1}) == asked({"reason": "capacity", "choice": 2})
    assert asked({"reason": "capacity", "choice": 2}) == ("ml.g5.12xlarge", False)


def test_the_same_instances_are_asked_for_again_at_growing_intervals():
    decisions = [type(decide(run(*["capacity"] * 3), None, NOW + later)) for later in (1799, 1800)]
    assert decisions == [Wait, CreateJob]
    assert "3 new jobs in a row got no capacity" in decide(run(*["capacity"] * 4), None, NOW).explanation


def test_a_job_that_fails_while_it_is_being_stopped_was_stopped():
    assert reason_of(job("failed", failure_reason="AlgorithmError: , exit code: 137", stop_began=True)) == "user"


def test_a_spot_run_goes_on_with_what_its_discount_left_of_the_budget():
    ending = {"reason": "max_runtime", "state": "stopped", "limited": True, "seconds": 17700, "billed_seconds": 5400}
    assert limit_of(run(ending, budget=10, spot=True)) == 3.5 * 3600 - 300


def test_a_training_plan_that_takes_no_more_jobs_is_left_for_the_fallback():
    manifest = run("node-lost", training_plan="mine", relaunch={"fallback": {"training_plan": None}})
    assert decide(replace(manifest, refusal=Refusal("never", "no", 0, NOW, NOW)), None, NOW).claim.choice == 1


def test_what_is_left_of_the_budget_is_the_time_limit():
    assert limit_of(run(budget=10)) == 5 * 3600 - 300
    assert limit_of(run(budget=1000)) == 86400
    assert limit_of(run(budget=10, instance=list(PRICES))) == 3600 - 300
    assert limit_of(run(budget=10, warm_pool="10m")) == 5 * 3600 - 900
    on_spot = {"reason": "node-lost", "seconds": 7200, "billed_seconds": 1800}
    assert limit_of(run(on_spot, budget=10)) == 4.5 * 3600 - 300
    spent = decide(run({"reason": "node-lost", "billed_seconds": 17500}, budget=10), None, NOW)
    assert (spent.state, spent.explanation) == ("failed", "too little is left of budget")
    stopped = decide(run({"reason": "max_runtime", "state": "stopped", "limited": True}, budget=10), None, NOW)
    assert (stopped.state, stopped.stop_reason) == ("stopped", "budget")


def test_max_runtime_is_for_the_whole_run_unless_it_is_a_reason_to_relaunch():
    lost = {"reason": "node-lost", "seconds": 3600}
    assert limit_of(run(lost, max_runtime="3h")) == 7200
    assert limit_of(run(lost, max_runtime="3h", relaunch={"when": ["node-lost", "max_runtime"]})) == 10800


def test_the_most_that_a_run_can_cost():
    def most(**keys):
        return most_dollars(run(max_runtime="55m", **keys).policy, PRICES)

    assert (most(), most(spot=True, relaunch=FALLBACK), most(budget=1.5)) == (2, 10, 1.5)
    assert (most(relaunch={"when": "max_runtime"}), most(instance="ml.p5.48xlarge")) == (200, None)


def test_only_a_time_limit_keeps_the_warm_pool():
    def released(reason):
        manifest = run({"reason": reason, "pool_seconds": 600}, relaunch={"when": [reason]}, warm_pool="10m")
        return decide(manifest, None, NOW).release_pool

    assert (released("gpu-fault"), released("node-lost"), released("max_runtime")) == ("run", "run", None)


@pytest.mark.parametrize(
    ("kind", "waited", "relaunch", "outcome"),
    [
        ("quota-in-use", 7000, 3, 0),
        ("quota-in-use", 7200, 3, "quota"),
        ("quota-in-use", 7200, FALLBACK, 1),
        ("quota-in-use", 0, {"when": "node-lost"}, "quota"),
        ("quota-too-low", 0, 3, "quota"),
        ("quota-too-low", 0, FALLBACK, 1),
        ("capacity", 0, FALLBACK, 1),
        ("later", 600_000, 3, 0),
        ("later", 610_000, FALLBACK, "launch-failed"),
        ("never", 0, FALLBACK, "launch-failed"),
    ],
)
def test_after_a_refusal_the_run_tries_again_falls_back_or_ends(kind, waited, relaunch, outcome):
    manifest = run("node-lost", spot=True, max_pending="2h", relaunch=relaunch)
    decided = decide(replace(manifest, refusal=Refusal(kind, "no", 0, NOW - waited, NOW)), None, NOW + 60)
    assert (decided.verdict.cause if isinstance(decided, End) else decided.claim.choice) == outcome


def test_max_pending_bounds_each_wait_but_never_the_training():
    def decided(*phases, **keys):
        manifest = run("node-lost", max_pending="1h", **keys).with_last_job(ending=None)
        return decide(manifest, job("running", *phases), 5000)

    assert decided(("Starting", 0)) == decided(("Training", 0), ("Interrupted", 9), ("Starting", 4000)) == StopJob(True)
    assert decided(("Starting", 0), ("Downloading", 9)) == decided(("Training", 0), ("Interrupted", 1401)) == Wait()
    assert decided(("Pending", 0), training_plan="starts-next-week") == Wait()


def test_a_stop_ends_the_run_between_jobs_but_not_before_a_claim_is_settled():
    stopped = replace(run("node-lost"), stop_requested=NOW + 1)
    assert decide(stopped, None, NOW + 2) == End("stopped", NOW + 1, "user")
    assert isinstance(decide(replace(stopped, claim=Claim(NOW, 0)), None, NOW + 2), Wait)
    completed = replace(run({"state": "completed"}), stop_requested=NOW - 1)
    assert decide(completed, None, NOW).state == "completed"


def test_a_run_that_nobody_watched_for_a_week_is_not_relaunched():
    assert "no job could be started for 8d" in decide(run("node-lost"), None, NOW + 8 * 86400).explanation


def test_later_jobs_have_valid_names_of_their_own():
    names = {job_name(run, "abcdef012", MAX_JOBS) for run in ("a", "a" * 63, "a" * 48 + "-b")}
    assert len(names) == 3 and all(len(name) <= 63 and "--" not in name and may_be_later_job(name) for name in names)


def test_a_manifest_survives_being_stored():
    manifest = run({"reason": "node-lost", "verdict": Verdict("node-lost", "gone", [1])}, relaunch=FALLBACK, budget=5)
    stored = json.loads(manifest.to_json())
    assert RunManifest.from_json(json.dumps(stored | {"new": 1}).encode()) == manifest
    with pytest.raises(OrchestratorError, match="later release"):
        RunManifest.from_json(json.dumps(stored | {"version": 2}).encode())
    with pytest.raises(OrchestratorError, match="damaged"):
        RunManifest.from_json(b'{"version": 1}')
