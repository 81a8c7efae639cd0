import json

import pytest

from orchestrator.aws import access, sdk
from orchestrator.aws.clients import Aws
from tests.support.aws import account, no_backoff  # noqa: F401
from tests.support.aws.server import DENIED
from tests.support.jobs import write_job
from tests.support.stack import empty_account, run_verb  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("empty_account", "no_backoff"),
    pytest.mark.filterwarnings("ignore::UserWarning:moto"),
]


@pytest.fixture(autouse=True)
def without_docker_or_studio(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sdk, "is_installed", lambda: False)


def examine(*arguments):
    result = run_verb("doctor", "--json", *arguments)
    checks = {check["subject"]: f"{check['state']}: {check['detail']}" for check in json.loads(result.stdout)}
    assert result.exit_code == any(check.startswith("failed") for check in checks.values())
    return checks


def failed(checks):
    return [subject for subject, check in checks.items() if check.startswith("failed")]


def test_an_empty_account_is_sent_to_setup_and_then_passes(tmp_path):
    before = examine()
    assert failed(before) == ["stack", "role", "bucket"]
    assert "orchestrator setup" in before["stack"]
    run_verb("setup")
    after = examine(write_job(tmp_path))
    assert [subject for subject, check in after.items() if not check.startswith("ok")] == ["quota", "Docker"]
    assert "could not be checked" in after["quota"]  # moto has no quotas of SageMaker's
    assert list(after) == [
        "credentials",
        "region",
        "stack",
        "supervisor",
        "role",
        "bucket",
        "quota",
        "security groups",
        "Docker",
        "torch",
    ]


def test_without_credentials_or_region_the_machine_is_still_checked(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    checks = examine()
    assert failed(checks) == ["credentials", "region"]
    assert "aws configure" in checks["credentials"]
    assert checks["torch"].startswith("ok")


def test_each_miss_of_a_job_has_its_fix(tmp_path):
    trust = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "sts:AssumeRole"}]}
    trust["Statement"][0]["Principal"] = {"Service": "ec2.amazonaws.com"}
    role = Aws().client("iam").create_role(RoleName="ec2", AssumeRolePolicyDocument=json.dumps(trust))["Role"]["Arn"]
    text = f"role: {role}\nbucket: nowhere\nnodes: 999\ninputs: {{a: 's3://nowhere/a/'}}\nimage: {{base: default}}"
    checks = examine(write_job(tmp_path, text))
    assert failed(checks) == ["role", "bucket", "quota", "input a", "Docker"]
    assert "trust policy" in checks["role"]
    assert "request-service-quota-increase" in checks["quota"]


@pytest.mark.parametrize(
    ("reference", "arn"),
    [
        ("secretsmanager:hf", "arn:aws:secretsmanager:{}:{}:secret:hf-??????"),
        ("ssm:/team/hf", "arn:aws:ssm:{}:{}:parameter/team/hf"),
    ],
)
def test_a_secret_that_the_role_may_not_read_is_named(tmp_path, monkeypatch, reference, arn):
    monkeypatch.setattr(access, "is_allowed", lambda aws, role, action, arn: action.startswith("s3:"))  # moto cannot
    run_verb("setup")
    role = examine(write_job(tmp_path, f"secrets: {{TOKEN: '{reference}'}}"))["role"]
    wanted = arn.format(Aws().region, Aws().client("sts").get_caller_identity()["Account"])
    assert role.startswith("warning") and wanted in role and "--secret-prefix" in role


def test_what_the_agents_sync_needs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "is_allowed", lambda aws, role, action, arn: action != "s3:DeleteObject")
    run_verb("setup")
    file = write_job(tmp_path, "checkpoints: {sync: agent}")
    checks = examine(file)
    assert checks["role"].startswith("warning") and "s3:DeleteObject" in checks["role"]
    assert checks["checkpoints"].startswith("ok")
    assert "needs boto3" in examine(file, "--set", "image.base=python:3.12")["checkpoints"]
    assert examine(file, "--set", "checkpoints.sync=sagemaker")["role"].startswith("ok")


def test_a_group_needs_rules_to_itself_in_both_directions(tmp_path):
    ec2 = Aws().client("ec2")
    group = ec2.create_security_group(GroupName="nodes", Description="nodes")["GroupId"]
    to_itself = {"GroupId": group, "IpPermissions": [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]}
    file = write_job(tmp_path, f"nodes: 2\nvpc: {{subnets: subnet-1, security_groups: {group}}}")

    def check(instance):
        return examine(file, "--set", f"instance={instance}")["security groups"]

    assert check("ml.g5.xlarge").startswith("failed: no inbound or outbound rule")
    ec2.authorize_security_group_ingress(**to_itself)
    assert check("ml.g5.xlarge").startswith("warning: no outbound rule")
    assert check("ml.p4d.24xlarge").startswith("failed: no outbound rule")
    ec2.authorize_security_group_egress(**to_itself)
    assert check("ml.p4d.24xlarge").startswith("ok")


def test_a_check_that_is_denied_only_warns(request):
    request.getfixturevalue("account").server.fail("ListServiceQuotas", DENIED)
    assert "could not be checked: access denied" in examine()["quota"]
