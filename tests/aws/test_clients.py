import os

import pytest
from botocore.compat import HAS_CRT

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.contract.errors import UsageError
from tests.support.aws.server import DENIED, DROPPED, EXPIRED, THROTTLED, Refusal

pytestmark = pytest.mark.usefixtures("no_backoff")


def list_jobs():
    return Aws().client("sagemaker").list_training_jobs()


def test_transient_faults_are_retried(account):
    account.server.fail("ListTrainingJobs", THROTTLED, DROPPED, Refusal("InternalFailure", status=500))
    assert list_jobs()["TrainingJobSummaries"] == []
    assert len(account.server.calls) == 4


def test_a_long_outage_does_not_use_up_the_retries_of_the_next_call(account):
    client, error = Aws().client("sagemaker"), Refusal("InternalFailure", status=500)
    account.server.fail("ListTrainingJobs", *[error] * 65)
    for _ in range(10):
        with pytest.raises(AwsError):
            client.list_training_jobs()
    assert client.list_training_jobs()["TrainingJobSummaries"] == []


def test_botocore_adds_no_retries_of_its_own(account, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "10")
    account.server.fail("ListTrainingJobs", *[THROTTLED] * 200)
    with pytest.raises(AwsError, match="kept throttling"):
        list_jobs()
    assert len(account.server.calls) == 12


@pytest.mark.parametrize(
    ("fault", "cause", "fix"),
    [
        (EXPIRED, "expired", "aws sso login"),
        (DENIED, "access denied for sagemaker:ListTrainingJobs", "administrator"),
        (Refusal("ResourceLimitExceeded", "The limit 'x usage'\nis 0 \x1b[2J"), "'x usage' is 0", "Service Quotas"),
        (Refusal("InsufficientCapacityError", "none left"), "no capacity", "another region"),
    ],
)
def test_a_lasting_fault_is_one_line_with_cause_and_fix(account, fault, cause, fix):
    account.server.fail("ListTrainingJobs", fault)
    with pytest.raises(AwsError) as raised:
        list_jobs()
    message = str(raised.value)
    assert cause in message and fix in message and message.isprintable()
    assert len(account.server.calls) == 1


@pytest.mark.parametrize(
    ("changes", "error", "fix"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "BOTO_CONFIG": os.devnull}, AwsError, "aws configure"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, AwsError, "incomplete"),
        ({"AWS_PROFILE": "nobody"}, AwsError, "list-profiles"),
        ({"AWS_DEFAULT_REGION": ""}, UsageError, "AWS_REGION"),
        ({"AWS_DEFAULT_REGION": "us east"}, AwsError, "region"),
        ({"AWS_ENDPOINT_URL_SAGEMAKER": "http://127.0.0.1:9"}, AwsError, "check the network"),
    ],
)
def test_a_machine_that_is_not_set_up_is_told_what_to_do(account, monkeypatch, changes, error, fix):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=fix):
        list_jobs()


def test_a_profile_from_aws_login_that_cannot_be_used_is_a_matter_of_credentials(account, monkeypatch, tmp_path):
    """Without the CRT botocore cannot read such a profile, and with it, this one has no session."""
    (tmp_path / "config").write_text("[default]\nlogin_session = arn:aws:iam::123456789012:user/test\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(AwsError, match=r"`aws login`" if HAS_CRT else r"pip install 'boto3\[crt\]'") as raised:
        list_jobs()
    assert raised.value.kind == "credentials"


def test_aws_region_wins_as_it_does_in_the_aws_cli(account, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    list_jobs()
    assert account.server.calls[0].region == "eu-west-1"


def test_an_answer_that_is_a_web_page(account):
    with pytest.raises(AwsError) as raised:  # moto answers a call that it lacks with one
        Aws().client("iam").simulate_principal_policy(PolicySourceArn=account.role, ActionNames=["s3:GetObject"])
    assert raised.value.transient and str(raised.value).isprintable()
