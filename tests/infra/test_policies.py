"""The stack's policies against the calls in the client's source, and the places that a request names."""

import ast
import re

import botocore.session
import pytest
from botocore import xform_name

from orchestrator.aws.supervisor import CODE_PREFIX
from orchestrator.contract.relaunch import MANIFEST_VARIABLE
from tests.support.aws.policies import allows, listed, stack_policies, supervisor_policy
from tests.support.jobs import REPOSITORY, TARGET, submission_of, write_job

# Calls whose IAM action has another name.
S3_ACTIONS = {"HeadBucket": "ListBucket", "ListObjectsV2": "ListBucket", "HeadObject": "GetObject"}
# What s3transfer and `docker push` do for us, and what CreateTrainingJob needs besides itself.
INDIRECT = {
    *("s3:AbortMultipartUpload", "s3:GetObject", "s3:PutObject", "iam:PassRole", "sagemaker:AddTags"),
    *("ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer", "ecr:PutImage"),
    *("ecr:InitiateLayerUpload", "ecr:UploadLayerPart", "ecr:CompleteLayerUpload"),
}
# A client tries to read a webhook's address, but the stack lets only its two roles read secrets.
SECRETS = {"secretsmanager:GetSecretValue", "ssm:GetParameter"}


@pytest.fixture(scope="module")
def submitter():
    return stack_policies(TARGET.bucket, TARGET.role)[0]


@pytest.fixture(scope="module")
def role():
    return stack_policies(TARGET.bucket, TARGET.role)[1]


def actions_of(statements):
    return {action for statement in statements for action in listed(statement.get("Action", []))}


def calls_in_the_client():
    """In each file that makes clients, every name or string that is a method of one of their services."""
    package = REPOSITORY / "orchestrator"
    skipped = (package / "node", package / "aws/stack_changes.py")  # the role's calls, and an administrator's
    session = botocore.session.get_session()
    calls = set()
    for file in package.rglob("*.py"):
        source = "" if any(map(file.is_relative_to, skipped)) else file.read_text()
        for service in set(re.findall(r'\.client\(\s*"([a-z0-9-]+)"', source)):
            nodes = list(ast.walk(ast.parse(source)))
            words = {node.value for node in nodes if isinstance(node, ast.Constant)}
            words |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and "_" in node.attr}
            model = session.get_service_model(service)
            operations = [name for name in model.operation_names if xform_name(name) in words]
            calls |= {f"{model.signing_name}:{S3_ACTIONS.get(name, name)}" for name in operations}
    return calls


def test_the_submitter_policy_covers_every_call_of_the_client(submitter):
    calls = calls_in_the_client()
    assert {"sagemaker:CreateTrainingJob", "logs:FilterLogEvents", "ecr:DescribeImages", "s3:ListBucket"} <= calls
    assert (calls | INDIRECT) - actions_of(submitter) == SECRETS


def test_each_may_reach_what_a_request_names_and_no_more(submitter, role, tmp_path):
    submission = submission_of(write_job(tmp_path))
    request = submission.request
    staged, checkpoint, model = (
        uri.replace("s3://", "arn:aws:s3:::") + "/file"
        for uri in (
            submission.uploads[0].uri,
            request["CheckpointConfig"]["S3Uri"],
            request["OutputDataConfig"]["S3OutputPath"],
        )
    )

    def reach(statements, action):
        return [allows(statements, action, place) for place in (staged, checkpoint, model, "arn:aws:s3:::other/file")]

    assert reach(submitter, "s3:GetObject") == reach(role, "s3:GetObject") == [True, True, True, False]
    assert reach(submitter, "s3:PutObject") == [True, True, False, False]
    assert reach(role, "s3:PutObject") == [False, True, True, False]
    assert reach(role, "s3:AbortMultipartUpload") == [False, True, True, False]
    assert reach(submitter, "s3:DeleteObject") == [False, True, True, False]
    assert reach(role, "s3:DeleteObject") == [False, True, False, False]
    assert allows(role, "s3:ListBucket", f"arn:aws:s3:::{TARGET.bucket}")
    to_sagemaker = {"iam:PassedToService": "sagemaker.amazonaws.com"}
    assert allows(submitter, "iam:PassRole", TARGET.role, to_sagemaker)
    assert not allows(submitter, "iam:PassRole", TARGET.role, {"iam:PassedToService": "ec2.amazonaws.com"})
    assert not allows(submitter, "iam:PassRole", "arn:aws:iam::123456789012:role/admin", to_sagemaker)
    assert allows(
        submitter, "sagemaker:CreateTrainingJob", "arn:aws:sagemaker:us-east-1:123456789012:training-job/run-1"
    )
    for statements in (submitter, role):
        assert allows(statements, "ecr:BatchGetImage", "arn:aws:ecr:us-east-1:763104351884:repository/pytorch")
        assert not any("*" in action for action in actions_of(statements))


def test_a_script_can_neither_write_its_manifest_nor_start_a_job(submitter, role, tmp_path):
    request = submission_of(write_job(tmp_path, "relaunch: 3")).request
    manifest = request["Environment"][MANIFEST_VARIABLE].replace("s3://", "arn:aws:s3:::")
    others = [manifest.replace("/runs/", "/open/"), f"arn:aws:s3:::{TARGET.bucket}/{CODE_PREFIX}/1.zip"]
    for action in ("s3:PutObject", "s3:DeleteObject"):
        assert not any(allows(role, action, place) for place in (manifest, *others))
        assert [allows(submitter, action, place) for place in (manifest, *others)] == [True, True, False]
    services = {action.partition(":")[0] for action in actions_of(role)}
    assert not services & {"sagemaker", "iam", "lambda", "events", "sns", "sts", "cloudformation"}


def test_the_supervisor_may_do_its_work_and_no_more():
    other = "arn:aws:sns:eu-west-1:210987654321:team"
    policy, bucket = supervisor_policy(TARGET.bucket, TARGET.role, topics=other), f"arn:aws:s3:::{TARGET.bucket}"
    to_sagemaker = {"iam:PassedToService": "sagemaker.amazonaws.com"}
    assert allows(policy, "iam:PassRole", TARGET.role, to_sagemaker)
    assert not allows(policy, "iam:PassRole", "arn:aws:iam::123456789012:role/admin", to_sagemaker)
    topics = ["arn:aws:sns:us-east-1:123456789012:orchestrator", other, "arn:aws:sns:us-east-1:123456789012:pager"]
    assert [allows(policy, "sns:Publish", topic) for topic in topics] == [True, True, False]
    store = f"{bucket}/orchestrator/checkpoints/run/nonce"
    assert allows(policy, "s3:GetObject", f"{store}/.orchestrator/state.json")
    for place in (f"{store}/last.pt", f"{store}/.orchestrator/uploads/1", f"{bucket}/orchestrator/runs/a/model.tar.gz"):
        assert not any(allows(policy, f"s3:{verb}Object", place) for verb in ("Get", "Put", "Delete"))
    assert not allows(policy, "s3:PutObject", f"{bucket}/{CODE_PREFIX}/1.zip")
    assert not any("*" in action or action.endswith("TrainingPlan") for action in actions_of(policy))
    assert "*" not in [resource for statement in policy for resource in listed(statement["Resource"])]


def test_nobody_may_buy_capacity(submitter, role):
    plan = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/any"
    for policy in (submitter, role, supervisor_policy(TARGET.bucket, TARGET.role)):
        assert not any(allows(policy, f"sagemaker:{verb}TrainingPlan", plan) for verb in ("Create", "Extend"))
