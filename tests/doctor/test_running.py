"""What surrounds the doctor's job: the price, the question, and a job that fails or must be stopped. Nothing runs."""

import json
import os
import pty
import re
import signal
import subprocess
import time

import pytest

import orchestrator
from orchestrator.aws import sdk
from orchestrator.cli.main import build_app
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.doctor import gathering
from orchestrator.runs.launch import Launch
from tests.support.aws.policies import deny
from tests.support.aws.server import DENIED, DROPPED, Refusal
from tests.support.command import COMMAND
from tests.support.hosts import wait_for
from tests.support.jobs import write_job
from tests.support.stack import run_verb

pytestmark = pytest.mark.usefixtures("no_backoff")


@pytest.fixture(autouse=True)
def idle_account(account, monkeypatch):
    account.runs_jobs = False
    account.as_in_the_stack()
    monkeypatch.setattr(gathering, "POLL_SECONDS", 0.01)


def once_started(action):
    """A `progress` that acts as soon as the job exists."""
    return lambda label, done, total: label.startswith("Started") and action()


def the_job(account):
    (job,) = account.jobs.values()
    return job


def differences(checkup):
    return {row.subject: row.detail for row in checkup.rows if row.result == "differed"}


def is_untouched(account):
    return not account.jobs and not account.s3.list_objects_v2(Bucket=account.bucket)["KeyCount"]


def refused_for_want_of_a_terminal(capsys, *arguments):
    with pytest.raises(OrchestratorError, match=r"no terminal.*-y"):
        build_app(["doctor"])(["doctor", "--job", *arguments], standalone_mode=False)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "price"),
    [
        ([], "about $0.09 (5m), at most $0.30 (18m)"),
        (["--instance", "ml.g4dn.12xlarge"], "about $1.34 (10m), at most $3.07 (23m)"),
        (["--instance", "ml.c5.2xlarge"], "NOT KNOWN, as AWS gave none"),
    ],
)
def test_without_a_terminal_or_yes_the_price_is_all_that_happens(account, capsys, arguments, price):
    assert price in refused_for_want_of_a_terminal(capsys, *arguments)
    assert is_untouched(account)


def test_no_at_the_question_uploads_nothing(account):
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    result = account.orchestrator("doctor", "--job", stdin=theirs)
    os.close(ours), os.close(theirs)
    assert (result.returncode, "Start it?" in result.stderr) == (1, True)
    assert is_untouched(account)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--instance", "ml.m5.large"], "--instance is for --job"),
        (["--job", "--instance", "g5.xlarge"], "one SageMaker type"),
        (["--job", "--instance", ""], "one SageMaker type"),
        (["--job", "--set", "max_runtime=1d"], "--set takes only region, role"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        run_verb("doctor", *arguments)


def test_a_job_file_lends_where_it_runs_but_not_its_size(account, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "START_SECONDS", 0)
    text = """
        nodes: 9
        spot: true
        max_runtime: 2d
        tags: {team: vision}
        vpc: {subnets: subnet-1, security_groups: sg-1}
        checkpoints: {sync: agent}
        sagemaker: {OutputDataConfig: {KmsKeyId: alias/ours}, StoppingCondition: {MaxRuntimeInSeconds: 99999}}
    """
    orchestrator.doctor_job(orchestrator.load_job(write_job(tmp_path, text), {"image": account.image}))

    request = the_job(account).request
    assert (request["ResourceConfig"]["InstanceType"], request["ResourceConfig"]["InstanceCount"]) == ("ml.m5.large", 2)
    assert request["StoppingCondition"]["MaxRuntimeInSeconds"] == 900
    assert not request.keys() & {"EnableManagedSpotTraining", "CheckpointConfig"}
    assert request["VpcConfig"]["Subnets"] == ["subnet-1"]
    assert {"Key": "team", "Value": "vision"} in request["Tags"]
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/ours"
    assert request["AlgorithmSpecification"]["TrainingImage"] == account.image


def test_a_quota_that_is_too_low_gives_a_table_and_no_job(account):
    account.catalog.quotas["ml.m5.large for training job usage"] = 0
    result = run_verb("doctor", "--job", "-y", "--json")
    checkup = json.loads(result.stdout)
    assert (result.exit_code, checkup["passed"]) == (1, False)
    (row,) = (row for row in checkup["rows"] if row["result"] == "differed")
    assert '"ml.m5.large for training job usage" is 0' in row["detail"]
    assert is_untouched(account)


def test_a_refused_job_is_explained_and_not_stopped(account):
    account.server.fail("CreateTrainingJob", Refusal("ResourceLimitExceeded", "The limit is 2 Instances"))
    assert "The limit is 2 Instances" in differences(orchestrator.doctor_job())["job"]
    assert not account.server.calls_of("StopTrainingJob")


def test_a_failure_is_quoted_without_the_accounts_details(account, monkeypatch):
    monkeypatch.setenv("LOGNAME", "maria")
    details = ["123456789012", account.bucket, "maria", "10.0.3.7", "Projects"]
    reason = (
        f"CapacityError: no capacity for {account.role} of maria in 123456789012 at 10.0.3.7, "
        f"bucket {account.bucket}, from /home/maria/My Projects/x.py"
    )
    labels = []

    def progress(label, done, total):
        labels.append(label)
        if label.startswith("Started"):
            the_job(account).enter("Failed", reason, FailureReason=reason)

    checkup = orchestrator.doctor_job(progress=progress)

    assert list(differences(checkup)) == ["job"]
    assert "[capacity] CapacityError: no capacity for <arn> of <user>" in differences(checkup)["job"]
    shown = json.dumps([checkup.to_dict(), labels])
    assert [detail for detail in details if detail in shown] == []


def test_an_error_before_the_job_does_not_name_the_account(account, monkeypatch):
    monkeypatch.setattr(sdk, "is_installed", lambda: False)
    account.submitter.statements.append(deny("cloudformation:*"))
    with pytest.raises(OrchestratorError, match="User: <arn> is not authorized") as raised:
        orchestrator.doctor_job()
    assert "123456789012" not in str(raised.value)


def test_a_job_that_gets_no_instances_is_stopped(account, monkeypatch):
    monkeypatch.setattr(gathering, "START_SECONDS", 0)
    assert "got no instances" in differences(orchestrator.doctor_job())["job"]
    assert the_job(account).status == "Stopping"


def test_a_job_that_cannot_be_seen_is_stopped(account):
    account.submitter.statements.append(deny("sagemaker:DescribeTrainingJob"))
    assert "access denied" in differences(orchestrator.doctor_job())["job"]
    assert the_job(account).status == "Stopping"


def test_a_short_outage_does_not_end_the_job(account):
    def fail_unseen():
        account.server.fail("DescribeTrainingJob", *[DROPPED] * 8)
        the_job(account).enter("Failed", FailureReason="ClientError: its own end")

    assert "its own end" in differences(orchestrator.doctor_job(progress=once_started(fail_unseen)))["job"]


def test_an_error_in_the_client_stops_the_job(account):
    with pytest.raises(ZeroDivisionError):
        orchestrator.doctor_job(progress=once_started(lambda: 1 / 0))
    assert the_job(account).status == "Stopping"


def test_ctrl_c_in_the_create_call_and_again_in_the_stop_still_stops_the_job(account, monkeypatch):
    start, sleep = Launch.start, time.sleep

    def interrupted_sleep(seconds):
        monkeypatch.setattr(time, "sleep", sleep)
        raise KeyboardInterrupt

    def interrupted_start(launch, detach):
        start(launch, detach=detach)
        monkeypatch.setattr(time, "sleep", interrupted_sleep)
        raise KeyboardInterrupt

    monkeypatch.setattr(Launch, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.doctor_job()
    assert the_job(account).status == "Stopping"


def test_a_job_that_cannot_be_stopped_is_named_with_the_command(account, monkeypatch):
    monkeypatch.setattr(gathering, "START_SECONDS", 0)
    account.server.fail("StopTrainingJob", *[DENIED] * 9)
    shown = run_verb("doctor", "--job", "-y").output
    assert re.search(f"may be billing.*`orchestrator stop {the_job(account).name}`", shown)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_and_shows_what_is_known(account, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "doctor", "--job", "-y"], **pipes) as client:
        wait_for(lambda: account.jobs)
        client.send_signal(number)
        shown, _ = client.communicate()
    assert (client.returncode, the_job(account).status) == (130, "Stopping")
    assert re.search(r"^held +price", shown, re.MULTILINE)
