"""From a job file to exactly one training job. These jobs run nothing."""

import json
import subprocess
import sys

import pytest

from orchestrator import OrchestratorError, UsageError, attach, load_job, submit
from orchestrator.aws import sdk
from orchestrator.aws.clients import Aws
from orchestrator.aws.prices import hourly_price
from orchestrator.backends import notes
from orchestrator.backends.sagemaker import pools
from orchestrator.contract.progress import no_progress
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.diagnosis.transports import TransportTestResult, locate_fault
from orchestrator.job.request.images import default_image
from orchestrator.runs.launch import Launch
from tests.support.aws.permissions import PRINCIPALS
from tests.support.aws.policies import deny
from tests.support.aws.server import ANSWER_LOST, DENIED, DROPPED, EXPIRED, THROTTLED, Refusal

pytestmark = pytest.mark.usefixtures("no_backoff")


@pytest.fixture
def job(account, tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "POLL_SECONDS", 0)
    account.runs_jobs = False
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()

    def load(**keys):
        where = {"region": account.region, "role": account.role, "bucket": account.bucket}
        keys = {"name": "a", "source": "code", "train": "train.py", "instance": "ml.m5.large", **where, **keys}
        (tmp_path / "job.yaml").write_text(json.dumps({key: value for key, value in keys.items() if value is not None}))
        return load_job(tmp_path / "job.yaml")

    return load


def review(job):
    return Launch.of(job, "sagemaker").review()


def bucket_keys(account):
    return [one["Key"] for one in account.s3.list_objects_v2(Bucket=account.bucket).get("Contents", [])]


@pytest.mark.parametrize("faults", [(), (ANSWER_LOST,), (DROPPED, THROTTLED), (ANSWER_LOST, *[DROPPED] * 9)])
@pytest.mark.parametrize("quota", [2, 16])
def test_one_submit_makes_one_job(account, job, faults, quota):
    account.catalog.quotas["ml.m5.large for training job usage"] = quota
    account.server.fail("CreateTrainingJob", *faults)
    assert list(account.jobs) == [] and [submit(job(nodes=2)).name] == list(account.jobs)


def test_someone_elses_job_is_not_taken_for_ours(account, job):
    submit(job(), name="taken")
    with pytest.raises(UsageError, match="already exists"):
        submit(job(), name="taken")


def test_an_unknown_outcome_is_said_to_be_unknown(account, job):
    account.server.fail("CreateTrainingJob", ANSWER_LOST)
    account.server.fail("DescribeTrainingJob", *[DROPPED] * 9)
    with pytest.raises(OrchestratorError, match=r"may have been created.*orchestrator status lost"):
        submit(job(), name="lost")


def test_a_job_that_shows_late_after_a_lost_answer_is_still_known_as_ours(account, job):
    not_found = Refusal("ValidationException", "Requested resource not found.")
    account.server.fail("CreateTrainingJob", ANSWER_LOST, None, ANSWER_LOST)
    account.server.fail("DescribeTrainingJob", not_found, DROPPED, not_found)
    assert [submit(job()).name] == list(account.jobs)
    account.server.fail("DescribeTrainingJob", *[not_found] * 6)
    with pytest.raises(OrchestratorError, match=r"may have been created.*no such job shows yet"):
        submit(job())


def test_an_input_that_the_role_may_not_read_names_the_fix(account, job):
    refusal = 'No S3 objects found ... and that the role "train" has "s3:ListBucket" permissions on bucket "data".'
    account.server.fail("CreateTrainingJob", Refusal("ValidationException", refusal))
    with pytest.raises(OrchestratorError, match=r'bucket "data"; `orchestrator setup --data-bucket'):
        submit(job())


def test_python_callers_get_the_warnings(account, job):
    account.server.fail("ListServiceQuotas", DENIED)
    labels = []
    submit(job(max_wait="2d"), progress=lambda label, done, total: labels.append(label))
    first, second = (label for label in labels if label.startswith("warning: "))
    assert "max_wait has no effect" in first and "the quotas could not be checked" in second


def test_all_problems_come_at_once_and_before_anything_is_sent(account, job):
    far = f"{account.bucket}-far"
    account.client("s3", "eu-west-1").create_bucket(
        Bucket=far, CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    account.s3.put_object(Bucket=far, Key="data/x", Body=b"x")
    account.catalog.quotas["ml.m5.large for spot training job usage"] = 1
    inputs = {"empty": f"s3://{account.bucket}/typo/", "far": f"s3://{far}/data/", "gone": "s3://no-such-bucket/x"}
    with pytest.raises(OrchestratorError) as raised:
        submit(job(inputs=inputs, image=account.image + "0", spot=True, nodes=2, max_runtime="6d"))
    for words in [
        f"nothing at s3://{account.bucket}/typo/",
        f"{far} is in eu-west-1",
        "no bucket named no-such-bucket",
        f"{account.image}0 does not exist",
        '"ml.m5.large for spot training job usage" is 1 in us-east-1 and the job needs 2',
        "request-service-quota-increase --service-code sagemaker --quota-code L-",
        '"Longest run time for a training job" is 432000',
    ]:
        assert words in str(raised.value)
    assert not account.jobs and not bucket_keys(account)


def test_the_default_total_counts_where_the_account_has_no_value_of_its_own(account, job):
    del account.catalog.quotas["Number of instances across all training jobs"]
    assert review(job(nodes=4)).warnings == []
    with pytest.raises(OrchestratorError, match='across all training jobs" is 4'):
        review(job(nodes=5))


def refusal_of_the_service(account, job):
    launch = Launch.of(job, "sagemaker")
    launch.stage(no_progress)
    with pytest.raises(OrchestratorError) as raised:
        launch.start(detach=True)
    return str(raised.value)


def test_a_preference_list_needs_every_type_to_fit(account, job):
    preferring = job(instance=["ml.g5.12xlarge", "ml.g4dn.12xlarge"], warm_pool="10m")
    account.catalog.quotas["ml.g4dn.12xlarge for training warm pool usage"] = 0
    (warning,) = review(preferring).warnings
    assert "warm pool may not be kept" in warning and "ml.g4dn.12xlarge" in warning
    account.catalog.quotas["ml.g4dn.12xlarge for training job usage"] = 0
    assert "ml.g4dn.12xlarge for training job usage" in refusal_of_the_service(account, preferring)
    with pytest.raises(OrchestratorError, match=r"or drop ml.g4dn.12xlarge from `instance`$"):
        review(preferring)


@pytest.mark.parametrize(
    ("image", "problem"),
    [
        (default_image("eu-west-1", gpu=False), "in eu-west-1 and the job in us-east-1"),
        ("123456789012.dkr.ecr.eu-west-1.amazonaws.com/mine:1", "in eu-west-1 and the job in us-east-1"),
        ("pytorch/pytorch:latest", "not in a private ECR repository"),
        ("public.ecr.aws/team/image:1", "not in a private ECR repository"),
    ],
)
def test_an_image_that_sagemaker_would_refuse_stops_the_submit(account, job, image, problem):
    with pytest.raises(OrchestratorError, match=problem):
        submit(job(image=image))
    assert not bucket_keys(account)
    assert "image" in refusal_of_the_service(account, job(image=image))


def test_an_image_in_a_registry_of_the_vpc_is_taken(account, job):
    raw = {"AlgorithmSpecification": {"TrainingImageConfig": {"TrainingRepositoryAccessMode": "Vpc"}}}
    assert submit(job(image="registry.internal/train:1", sagemaker=raw)).describe().state == "pending"


@pytest.mark.parametrize("region", ["us-gov-west-1", "cn-north-1"])
def test_no_price_is_asked_for_outside_the_commercial_regions(account, region):
    assert hourly_price(Aws(region), "ml.m5.large") is None and not account.server.calls


def failed_with_a_pool(account, job, reason):
    run = submit(job(warm_pool="10m"))
    account.jobs[run.name].enter("Failed", FailureReason=f"AlgorithmError: {reason}, exit code: 1")
    return run


@pytest.mark.parametrize(
    ("reason", "keys", "pool"),
    [
        ("[gpu-fault] rank 0 on algo-1 raised Xid 79", {}, "Terminated"),
        (locate_fault({"algo-1": [TransportTestResult("between", 1)], "algo-2": []}).failure_text(), {}, "Terminated"),
        ("[collective-timeout] rank 0 on algo-1 waited", {}, "Reused"),
        ("[user-exception] rank 0 on algo-1 raised KeyError", {}, "Reused"),
        ("[gpu-fault] rank 0 on algo-1 raised Xid 79", {"nodes": 2}, "Available"),
        ("[gpu-fault] rank 0 on algo-1 raised Xid 79", {"role": "arn:aws:iam::123456789012:role/other"}, "Available"),
    ],
)
def test_a_pool_is_released_only_if_the_job_could_get_a_machine_that_was_blamed(account, job, reason, keys, pool):
    failed = failed_with_a_pool(account, job, reason)
    submit(job(**keys))
    assert account.jobs[failed.name].pool == pool and set(pools.MACHINE_CAUSES) <= CAUSES.keys()


def test_the_pool_of_a_colleague_who_shares_the_role_is_named_and_left_alone(account, job):
    theirs, labels = failed_with_a_pool(account, job, "[node-lost] algo-1 stopped answering"), []
    notes.forget_region(theirs.name)
    submit(job(), progress=lambda label, done, total: labels.append(label))
    assert not account.server.calls_of("UpdateTrainingJob")
    assert sum(f"--training-job-name {theirs.name} " in label for label in labels if "warning" in label) == 1


def test_a_job_that_may_not_be_described_does_not_hide_a_faulty_pool(account, job):
    resources = {"InstanceType": "ml.m5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 30}
    private = account.add_job("private", ResourceConfig=resources | {"KeepAlivePeriodInSeconds": 600})
    private.enter("Completed")
    account.submitter.statements.append(deny("sagemaker:DescribeTrainingJob") | {"Resource": private.arn})
    failed = failed_with_a_pool(account, job, "[node-lost] algo-1 stopped answering")
    submit(job())
    assert account.jobs[failed.name].pool == "Terminated"


@pytest.mark.parametrize("denied", [None, "UpdateTrainingJob", "ListTrainingJobs"])
def test_resuming_releases_a_faulty_pool_or_says_in_one_line_that_it_cannot(account, job, denied):
    account.as_in_the_stack()
    failed, labels = failed_with_a_pool(account, job, "[node-lost] algo-1 stopped answering"), []
    prefix = account.jobs[failed.name].request["CheckpointConfig"]["S3Uri"].split("/", 3)[3]
    account.s3.put_object(Bucket=account.bucket, Key=f"{prefix}last.pt", Body=b"1")
    account.submitter.statements.append(deny(f"sagemaker:{denied}"))
    notes.forget_region(failed.name)  # as on another machine
    failed.resume(progress=lambda label, done, total: labels.append(label))
    assert account.jobs[failed.name].pool == ("Reused" if denied else "Terminated")
    assert sum("warning" in label and "access denied" in label for label in labels) == bool(denied)


def test_a_check_without_permission_warns_but_expired_credentials_stop(account, job):
    account.server.fail("ListServiceQuotas", DENIED)
    account.server.fail("GetProducts", DENIED)
    found = review(job(image=account.image))
    assert ["access denied" in warning for warning in found.warnings] == [True, True]
    assert found.dollars_per_hour is None
    account.server.fail("ListServiceQuotas", EXPIRED)
    with pytest.raises(OrchestratorError, match="expired"):
        review(job())


def test_the_price_is_for_training_on_all_nodes_and_is_cached(account, job):
    assert review(job(instance="ml.g4dn.12xlarge", nodes=5)).dollars_per_hour == 20
    asked = len(account.server.calls_of("GetProducts"))
    assert review(job(instance="ml.g4dn.12xlarge", nodes=2)).dollars_per_hour == 8
    assert len(account.server.calls_of("GetProducts")) == asked
    assert review(job(instance="ml.m5.2xlarge")).dollars_per_hour is None


@pytest.mark.parametrize(
    "keys",
    [
        {"spot": True, "max_runtime": "1h", "max_wait": "2h", "tags": {"team": "vision"}},
        {"instance": ["ml.g5.12xlarge", "ml.g4dn.12xlarge"], "warm_pool": "30m", "network_isolation": True},
        {"metrics": {"loss": "loss=(.+)"}, "secrets": {"TOKEN": "ssm:/token"}, "volume_size": 200},
        {
            "vpc": {"subnets": ["subnet-0123456789abcdef0"], "security_groups": ["sg-0123456789abcdef0"]},
            "inputs": {"lustre": {"fsx": "fs-0123456789abcdef0", "directory": "/fsx/data"}},
        },
    ],
)
def test_the_service_takes_each_kind_of_request(account, job, keys):
    assert submit(job(**keys)).describe().state == "pending"


def test_an_input_that_is_edited_at_the_prompt_is_not_stored_under_its_old_hash(account, job, tmp_path):
    launch = Launch.of(job(inputs={"train": "code"}), "sagemaker")
    (tmp_path / "code/train.py").write_text("edited")
    with pytest.raises(OrchestratorError, match="train changed"):
        launch.stage(no_progress)
    assert not [key for key in bucket_keys(account) if "/train/" in key]


def test_a_staged_request_can_be_sent_by_any_sdk(account, job, tmp_path):
    job(inputs={"train": "code"})
    staged = account.orchestrator("submit", tmp_path / "job.yaml", "--stage-only")
    assert staged.returncode == 0 and not account.jobs, staged.stderr
    account.client("sagemaker").create_training_job(**json.loads(staged.stdout))
    assert len(account.jobs) == 1


def test_a_dry_run_imports_neither_boto3_nor_the_sdk(account, job, tmp_path):
    job()
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "submit", tmp_path / "job.yaml", "--dry-run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not {"boto3", "botocore.client", "sagemaker"} & imported
    assert json.loads(done.stdout)["RoleArn"] == account.role
    assert not account.server.calls and not bucket_keys(account)


def test_a_run_is_found_again_in_the_region_of_its_job_file(account, job, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    name = submit(job()).name
    assert attach(name).describe().name == name
    assert {call.region for call in account.server.calls} == {account.region}


def test_a_name_leads_to_one_job_and_an_arn_to_its_own_region(account, job):
    account.server.fail("CreateTrainingJob", DENIED)
    with pytest.raises(OrchestratorError, match="denied"):
        submit(job(), name="twice")
    assert notes.region_of("twice") is None
    submit(job(), name="twice")
    with pytest.raises(UsageError, match="submitted to us-east-1"):
        submit(job(region="eu-west-1"), name="twice")
    attach("arn:aws:sagemaker:eu-west-1:123456789012:training-job/twice").stop()
    assert [call.region for call in account.server.calls_of("StopTrainingJob")] == ["eu-west-1"]


def test_a_quota_that_is_not_listed_is_said_to_be_unchecked(account, job):
    assert "ml.c5n.18xlarge for training job usage" not in account.catalog.quotas
    reviewed = review(job(instance="ml.c5n.18xlarge"))
    (warning,) = reviewed.warnings
    assert "could not be checked" in warning and reviewed.by_code == {"quota-missing": warning}


def test_a_quota_and_a_price_that_cannot_be_read_have_their_codes(account, job):
    account.server.fail("ListServiceQuotas", DENIED)
    account.server.fail("GetProducts", DENIED)
    reviewed = review(job())
    assert reviewed.by_code == dict(zip(["quota-unread", "price-unread"], reviewed.warnings, strict=True))


def test_a_folder_without_its_slash_warns_of_its_siblings(account, job):
    for key in ("v3/a", "v30/a", "v3.zip", "v4/a"):
        account.s3.put_object(Bucket=account.bucket, Key=key, Body=b"x")
    inputs = {name: f"s3://{account.bucket}/{key}" for name, key in {"a": "v3", "b": "v3/", "c": "v4"}.items()}
    (warning,) = review(job(inputs=inputs)).warnings
    assert warning.startswith("input a: ") and "v3.zip" in warning and "v30/" in warning


def test_role_and_bucket_come_from_the_stack(account, job):
    outputs = {"RoleArn": account.role + "-of-stack", "Bucket": "of-stack", "RepositoryUri": "host/orchestrator"}
    template = {"Resources": {}, "Outputs": {key: {"Value": value} for key, value in outputs.items()}}
    unset = job(region="eu-west-3", role=None, bucket=None)
    with pytest.raises(UsageError, match="no role and no bucket; run `orchestrator setup`"):
        Launch.of(unset, "sagemaker")
    account.client("cloudformation", "eu-west-3").create_stack(
        StackName="orchestrator", TemplateBody=json.dumps(template)
    )
    request = Launch.of(unset, "sagemaker").submission.request
    assert request["RoleArn"] == outputs["RoleArn"]
    assert request["OutputDataConfig"]["S3OutputPath"].startswith("s3://of-stack/")
    labels = []
    Launch.of(job(region="eu-west-3", role=None), "sagemaker", progress=lambda label, done, total: labels.append(label))
    assert "may write only to of-stack" in labels[0]
    with pytest.raises(UsageError, match="setup --vpc"):
        Launch.of(job(region="eu-west-3", vpc=True), "sagemaker")


def test_in_studio_the_sdk_gives_role_and_bucket(account, job, monkeypatch, capsys):
    assert sdk.is_installed()
    name = "AmazonSageMaker-ExecutionRole-20260101T000000"  # the SDK knows this one's path without iam:GetRole
    role = account.client("iam").create_role(RoleName=name, Path="/service-role/", AssumeRolePolicyDocument="{}")
    keys = account.client("sts").assume_role(RoleArn=role["Role"]["Arn"], RoleSessionName="SageMaker")["Credentials"]
    account.as_in_studio()
    monkeypatch.setitem(PRINCIPALS, keys["AccessKeyId"], account.submitter)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    unset, bucket = job(region="ca-central-1", role=None, bucket=None), "sagemaker-ca-central-1-123456789012"
    for dry_run in (True, False):
        request = Launch.of(unset, "sagemaker", dry_run=dry_run).submission.request
        assert request["RoleArn"] == role["Role"]["Arn"]
        assert request["OutputDataConfig"]["S3OutputPath"].startswith(f"s3://{bucket}/")
        assert (bucket in [one["Name"] for one in account.s3.list_buckets()["Buckets"]]) is not dry_run
    assert capsys.readouterr().out == ""


def test_resuming_copies_checkpoints_without_markers_and_leaves_the_original(account, job):
    old = submit(job())
    account.jobs[old.name].enter("Stopped")
    prefix = account.jobs[old.name].request["CheckpointConfig"]["S3Uri"].split("/", 3)[3]
    names = ["last.pt", "step-9/shard 0.bin", "last.pt.sagemaker-uploaded"]
    for name in names:
        account.s3.put_object(Bucket=account.bucket, Key=prefix + name, Body=name.encode())
    resumed = account.orchestrator("resume", old.name, "--name", "again", "-d")
    assert resumed.returncode == 0, resumed.stderr
    for pattern, warnings in (("step-*", 0), ("weights/last.pt", 1)):
        launch = Launch.resuming(old.jobs, {"resume.from": pattern, "resume.args": "${checkpoint}"})
        assert sum("starts from nothing" in warning for warning in launch.submission.warnings) == warnings
    assert sorted(old.backend.checkpoints("again")) == names[:2]
    assert {prefix + name for name in names} <= set(bucket_keys(account))
    first, second = (account.jobs[name].request for name in (old.name, "again"))
    assert first["CheckpointConfig"] != second["CheckpointConfig"]
    assert first["AlgorithmSpecification"] == second["AlgorithmSpecification"]
