"""Every call for a job, with no more rights than the stack or Studio gives."""

import json
from types import SimpleNamespace

import pytest

from orchestrator import OrchestratorError, attach
from orchestrator.aws import sdk, uploads
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.backends.sagemaker import logs
from orchestrator.images import push
from tests.support.aws.permissions import ACCOUNT
from tests.support.command import write_job
from tests.support.interruptions import TORCHLESS
from tests.support.stack import run_verb

# What Studio's role is refused. Each only improves on something that works without it.
OPTIONAL = {
    "cloudformation:DescribeStacks",
    "iam:GetRole",
    "logs:FilterLogEvents",
    "pricing:GetProducts",
    "servicequotas:ListServiceQuotas",
}

SAVES_AND_WAITS = """
    import os, pathlib, time
    folder = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"])
    found = sorted(folder.glob("step-*.txt"))
    print("found", [path.read_text() for path in found[-1:]], "and a token of", len(os.environ["TOKEN"]), flush=True)
    step = int(found[-1].read_text()) + 1 if found else 1
    (folder / f"step-{step}.txt").write_text(str(step))
    for path in found:
        path.unlink()
    pathlib.Path(os.environ["SM_MODEL_DIR"], "model.txt").write_text(str(step))
    time.sleep(0 if found else 600)
"""


@pytest.fixture(params=["stack", "studio"])
def world(request, account, monkeypatch):
    """The job file's keys that lead there. Afterwards, nothing that is needed must have been refused."""
    monkeypatch.setattr(sdk, "is_installed", lambda: False)
    if request.param == "stack":
        account.as_in_the_stack()
        yield {}
        assert account.denied() == set()
    else:
        account.as_in_studio()
        yield {"role": account.role, "bucket": account.bucket}
        assert account.denied() <= OPTIONAL and not account.execution_role.denied


def verb(*arguments, exits=0):
    result = run_verb(*arguments)
    assert result.exit_code == exits, result.output
    return result.output


@pytest.mark.heavy
@pytest.mark.thorough(brief=1)
def test_every_call_for_a_job_is_granted(account, world, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.2)
    secret = f"{'AmazonSageMaker-' if world else 'orchestrator/'}{account.bucket}"
    account.client("secretsmanager").create_secret(Name=secret, SecretString="seven!!")
    account.s3.put_object(Bucket=account.bucket, Key="data/a", Body=b"a")
    keys = {"instance": "ml.m5.large", "image": account.image, "env": TORCHLESS, "tags": {"team": "vision"}, **world}
    keys |= {"inputs": {"remote": f"s3://{account.bucket}/data/", "local": "source"}, "warm_pool": "5m"}
    keys |= {"secrets": {"TOKEN": f"secretsmanager:{secret}"}, "checkpoints": {"sync": "agent", "keep": 1}}
    job = write_job(tmp_path, SAVES_AND_WAITS, resume={"from": "step-*", "args": "${checkpoint}"}, **keys)

    verb("doctor", job)
    verb("submit", job, "--name", "first", "-d")
    next(item for item in attach("first").follow() if getattr(item, "kind", "") == "checkpoint")
    assert "first" in verb("list", "--on", "sagemaker")
    verb("stop", "first", "--wait")
    assert json.loads(verb("status", "first", "--json"))["attempts"] == 1
    assert "found [] and a token of 7" in verb("logs", "first", "--tail", 50, "--rank", 0)
    assert "found ['1']" in verb("resume", "first", "--name", "second")
    assert "found ['2']" in verb(
        "submit", job, "--name", "third", "--from", "second", "--set", "checkpoints.sync=sagemaker"
    )
    verb("download", "third", tmp_path / "out")
    for name, step in (("second", 2), ("third", 3)):
        verb("download", name, tmp_path / name, "--checkpoint")
        assert (tmp_path / name / f"checkpoint/step-{step}.txt").read_text() == str(step)
    verb("report", "third", "-o", tmp_path / "report.html")
    verb("diagnose", "third")

    assert (tmp_path / "out/model/model.txt").read_text() == "3"
    assert {"s3:PutObject", "s3:DeleteObject", "secretsmanager:GetSecretValue"} <= account.execution_role.granted


def test_an_image_is_pushed_to_a_repository_that_may_be_written(account, world, monkeypatch, tmp_path):
    """Docker is played by the calls that ECR counts a push as."""

    def docker_push(command, separator, reference, progress):
        repository, tag = reference.partition("/")[2].split(":")
        for action in ("BatchCheckLayerAvailability", "InitiateLayerUpload", "UploadLayerPart", "CompleteLayerUpload"):
            account.submitter.require(f"ecr:{action}", f"arn:aws:ecr:us-east-1:{ACCOUNT}:repository/{repository}")
        put_image(Aws(), repository, tag)
        return ""

    monkeypatch.setattr(push, "follow", docker_push)
    monkeypatch.setattr(push, "image_for_sagemaker", lambda *_: SimpleNamespace(id=account.bucket[-8:], digests=[]))
    for name in ("push.require_docker", "push.docker", "registry.docker"):
        monkeypatch.setattr(f"orchestrator.images.{name}", lambda *_, **__: None)
    job = write_job(tmp_path, "", name=account.bucket[-8:].join("ab"), instance="ml.m5.large", **world)
    first, again = (json.loads(run_verb("push", job, "--image", "mine", "--json").stdout) for _ in range(2))
    assert first["uri"] == again["uri"] and (first["changed"], again["changed"]) == (True, False)
    account.runs_jobs = False
    verb("submit", job, "-d", "--set", f"image={first['uri']}")


def test_without_the_stack_a_repository_that_is_in_use_stays_in_use(account):
    account.as_in_studio()
    account.client("ecr").create_repository(repositoryName=(old := f"orchestrator/{account.bucket}"))
    assert push._default_repository(Aws(), account.bucket, lambda *_: None) != old
    put_image(account, old, "1")
    assert push._default_repository(Aws(), account.bucket, lambda *_: None) == old


def put_image(caller, repository, tag):
    manifest = {"schemaVersion": 2, "mediaType": push.DOCKER_MANIFEST, "layers": [], "config": {"digest": tag}}
    caller.client("ecr").put_image(repositoryName=repository, imageTag=tag, imageManifest=json.dumps(manifest))


def test_in_studio_each_check_that_is_refused_costs_one_line(account, tmp_path):
    account.as_in_studio()
    account.runs_jobs = False
    job = write_job(tmp_path, "", instance="ml.m5.large")
    printed = run_verb("submit", job, "-d", *account.settings).stderr.splitlines()
    assert account.jobs and [line for line in printed if "denied" in line] == [
        "warning: the quotas could not be checked: access denied for servicequotas:ListServiceQuotas",
        "warning: the price is not known: access denied for pricing:GetProducts",
    ]
    with pytest.raises(OrchestratorError, match=r"list subnets.*cloudformation:DescribeStacks"):
        run_verb("submit", job, "--set", "vpc=true", *account.settings)


def test_large_files_are_sent_and_copied_in_parts(account, world, monkeypatch):
    monkeypatch.setattr(uploads, "_PART_BYTES", size := 5 << 20)
    first, second = (f"s3://{account.bucket}/orchestrator/{part}/big" for part in ("staged", "checkpoints"))
    for source, target in ((bytes(size + 1), first), (first, second)):
        uploads.transfer(Aws(), [uploads.Transfer(source, target, size + 1)], lambda *_: None)
    assert account.s3.head_object(Bucket=account.bucket, Key="orchestrator/checkpoints/big")["ETag"].endswith('-2"')


@pytest.mark.parametrize(
    ("service", "method", "parameters"),
    [
        ("s3", "put_object", {"Bucket": "OURS", "Key": "orchestrator/runs/model.tar.gz"}),
        ("s3", "head_object", {"Bucket": "other", "Key": "a"}),
        ("s3", "copy_object", {"Bucket": "OURS", "Key": "orchestrator/staged/a", "CopySource": "other/a"}),
        ("s3", "get_bucket_policy", {"Bucket": "OURS"}),
        ("sagemaker", "delete_endpoint", {"EndpointName": "a"}),
        ("logs", "filter_log_events", {"logGroupName": "/aws/lambda/a"}),
        ("ecr", "create_repository", {"repositoryName": "other"}),
        ("iam", "get_role", {"RoleName": "admin"}),
        ("cloudformation", "describe_stacks", {"StackName": "other"}),
        ("secretsmanager", "get_secret_value", {"SecretId": "orchestrator/a"}),
        ("ec2", "describe_instances", {}),
    ],
)
def test_the_stand_in_refuses_what_the_stack_does_not_grant(account, service, method, parameters):
    account.as_in_the_stack()
    parameters = {name: value.replace("OURS", account.bucket) for name, value in parameters.items()}
    with pytest.raises(AwsError, match="access denied"):
        Aws().client(service).once(method, **parameters)
    assert len(account.submitter.denied) == 1


def test_a_role_or_an_input_that_is_not_the_stacks_is_refused(account, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # or `doctor` would ask this machine's Docker
    account.as_in_the_stack()
    account.s3.create_bucket(Bucket=(other := f"{account.bucket}-data"))
    account.s3.put_object(Bucket=other, Key="a", Body=b"a")
    job = write_job(tmp_path, "", instance="ml.m5.large", inputs={"train": f"s3://{other}/"})
    assert f"setup --data-bucket {other}" in verb("doctor", job)
    with pytest.raises(AwsError, match="iam:PassRole"):
        run_verb("submit", job, "-d", "--set", f"role=arn:aws:iam::{ACCOUNT}:role/admin")
    with pytest.raises(OrchestratorError, match="setup --data-bucket"):
        run_verb("submit", job, "-d")
