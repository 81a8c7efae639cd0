"""Status, list and stop, on jobs that other tools made."""

import json

import pytest

from orchestrator import NoSuchRunError
from tests.support.aws.server import ANSWER_LOST


@pytest.mark.parametrize(
    ("phases", "state", "stop_reason"),
    [
        (["Pending"], "pending", None),
        (["Downloading", "Training"], "running", None),
        (["Training", "Interrupted", "Starting"], "running", None),
        (["Training", "SomethingNew"], "running", None),
        (["Training", "Uploading", "Completed"], "completed", None),
        (["Training", "Stopping", "Stopped"], "stopped", "user"),
        (["Training", "MaxRuntimeExceeded"], "stopped", "max_runtime"),
        (["Training", "MaxRuntimeExceeded", "Uploading", "Completed"], "stopped", "max_runtime"),
        (["MaxWaitTimeExceeded"], "stopped", "max_wait"),
    ],
)
def test_states(account, backend, phases, state, stop_reason):
    job = account.add_job("theirs")
    for phase in phases:
        job.enter(phase)
    described = backend.describe("theirs")
    assert (described.state, described.stop_reason) == (state, stop_reason)
    assert [phase.name for phase in described.phases] == ["Starting", *phases]


def test_instance_groups_are_counted_and_priced(account, backend):
    groups = [
        {"InstanceGroupName": "data", "InstanceType": "ml.m5.large", "InstanceCount": 3},
        {"InstanceGroupName": "gpus", "InstanceType": "ml.g4dn.12xlarge", "InstanceCount": 2},
    ]
    job = account.add_job("mixed", ResourceConfig={"InstanceGroups": groups, "VolumeSizeInGB": 30})
    described = backend.describe(job.arn)
    assert (described.name, described.nodes, backend.hourly_price(described)) == ("mixed", 5, 9.5)


def test_a_capacity_failure_comes_with_its_fix(account):
    account.add_job("waited").enter("Failed", FailureReason="CapacityError: Unable to provision \x1b[2Jcapacity.")
    shown = account.orchestrator("status", "waited")
    assert "list more types under `instance`" in shown.stdout + shown.stderr
    assert "\x1b" not in shown.stdout + shown.stderr


def test_following_a_job_that_ran_out_of_time_is_no_success(account):
    job = account.add_job("slow")
    job.enter("MaxRuntimeExceeded", TrainingEndTime=1_700_000_000)
    assert account.orchestrator("logs", "slow", "-f").returncode == 103
    assert json.loads(account.orchestrator("status", "slow", "--json").stdout)["stop_reason"] == "max_runtime"


@pytest.mark.parametrize("name", ["absent", "not_a name", "", "../x", "x" * 300])
def test_an_unknown_name(backend, name):
    with pytest.raises(NoSuchRunError):
        backend.describe(name)


def test_listing_pages_newest_first(account, backend):
    account.training.page_jobs = 2
    for number in range(7):
        account.add_job(f"job-{number}")
    assert [run.name for run in backend.runs()][:5] == [f"job-{number}" for number in (6, 5, 4, 3, 2)]


def test_stopping_twice_or_after_a_lost_answer_is_no_error(account, backend, no_backoff):
    job = account.add_job("theirs")
    account.server.fail("StopTrainingJob", ANSWER_LOST)
    backend.stop("theirs")
    backend.stop("theirs")
    assert job.status == "Stopping"
