import io
import json
import time
import zipfile
from dataclasses import asdict

import pytest

from orchestrator.aws import stack_changes, supervisor
from orchestrator.aws.clients import Aws
from orchestrator.aws.stack import describe_stack, stack_outputs
from orchestrator.cli.output import Output
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.doctor import readiness
from tests.support.jobs import write_job
from tests.support.stack import empty_account, run_verb  # noqa: F401

pytestmark = [pytest.mark.usefixtures("empty_account"), pytest.mark.filterwarnings("ignore::UserWarning:moto")]


def parameters():
    return {entry["ParameterKey"]: entry["ParameterValue"] for entry in describe_stack(Aws())["Parameters"]}


def test_setup_shows_and_makes_the_stack_which_submit_then_finds(tmp_path):
    assert stack_outputs(Aws()) is None
    first = run_verb("setup", "--data-bucket", "s3://acme-data/")
    outputs = stack_outputs(Aws())
    assert first.stdout.index("AWS::S3::Bucket") < first.stdout.index("ready") < first.stdout.index(outputs.role)
    assert outputs.repository.endswith("/orchestrator")

    again = run_verb("setup", "--json")
    assert "up to date" in again.stderr
    assert json.loads(again.stdout) == json.loads(json.dumps(asdict(outputs)))
    assert parameters()["DataArns"] == "arn:aws:s3:::acme-data,arn:aws:s3:::acme-data/*"
    assert "no longer read acme-data;" in run_verb("setup", "--data-bucket", "other", "--dry-run").stderr

    request = json.loads(run_verb("submit", write_job(tmp_path), "--dry-run").stdout)
    assert request["RoleArn"] == outputs.role
    assert request["CheckpointConfig"]["S3Uri"].startswith(f"s3://{outputs.bucket}/")


def test_an_update_is_shown_and_made_only_when_agreed():
    run_verb("setup")
    assert "Modify" in run_verb("setup", "--secret-prefix", "team/", "--dry-run").stdout
    assert parameters()["SecretPrefix"] == "orchestrator/"
    assert Aws().client("cloudformation").list_change_sets(StackName="orchestrator")["Summaries"] == []
    run_verb("setup", "--secret-prefix", "team/")
    assert parameters()["SecretPrefix"] == "team/"


def test_the_vpc_reaches_a_job_that_asks_for_it(tmp_path):
    assert "billed by the hour" in run_verb("setup", "--vpc").stderr
    outputs = stack_outputs(Aws())
    request = json.loads(run_verb("submit", write_job(tmp_path, "vpc: true"), "--dry-run").stdout)
    assert request["VpcConfig"] == {"Subnets": list(outputs.subnets), "SecurityGroupIds": list(outputs.security_groups)}
    subnets = Aws().client("ec2").describe_subnets(SubnetIds=list(outputs.subnets))["Subnets"]
    assert (len(subnets), len({subnet["AvailabilityZone"] for subnet in subnets})) == (3, 3)


def test_a_dry_run_or_a_no_leaves_no_stack(monkeypatch):
    monkeypatch.setattr(Output, "confirm", lambda *_: False)
    assert "AWS::IAM::Role" in run_verb("setup", "--dry-run").stdout
    assert describe_stack(Aws()) is None
    assert run_verb("setup").exit_code == 1
    assert describe_stack(Aws()) is None


def test_someone_elses_stack_of_the_same_name_is_left_alone():
    template = {"Resources": {"Theirs": {"Type": "AWS::SQS::Queue"}}}
    Aws().client("cloudformation").create_stack(StackName="orchestrator", TemplateBody=json.dumps(template))
    with pytest.raises(OrchestratorError, match="setup did not make it"):
        run_verb("setup")


def test_a_data_bucket_must_be_a_name():
    with pytest.raises(UsageError, match="name alone"):
        run_verb("setup", "--data-bucket", "acme/prefix")


class FailingCreation:
    """CloudFormation when a creation fails, which moto cannot play."""

    def __init__(self):
        self.statuses = ["DELETE_COMPLETE", "DELETE_IN_PROGRESS", "DELETE_COMPLETE"]

    def client(self, _):
        return self

    def create_stack(self, ClientRequestToken, **_):
        self.token = ClientRequestToken
        return {"StackId": "id"}

    def describe_stacks(self, **_):
        return {"Stacks": [{"StackStatus": self.statuses.pop(0)}]}

    def items(self, *_, **__):
        newest_first = [("Bucket", "cancelled", self.token), ("Repository", "exists", self.token), ("Vpc", "old", "x")]
        fields = ("LogicalResourceId", "ResourceStatusReason", "ClientRequestToken")
        return [dict(zip(fields, event, strict=True), ResourceStatus="CREATE_FAILED") for event in newest_first]


def test_a_failed_creation_names_its_first_cause():
    with (
        stack_changes.propose(FailingCreation(), {}) as proposal,
        pytest.raises(OrchestratorError, match=r"undone \(Repository: exists\)"),
    ):
        proposal.apply()


def test_the_supervisor_is_deployed_with_its_code_and_kept_current(account, monkeypatch):
    shown = run_verb("setup", "--supervisor", "--email", "team@example.com").stdout
    assert all(kind in shown for kind in ("Lambda::Function", "Events::Rule", "SNS::Topic", "SNS::Subscription"))
    outputs = stack_outputs(Aws())
    assert outputs.supervisor == supervisor.package_version()
    key = f"{supervisor.CODE_PREFIX}/{outputs.supervisor}.zip"
    code = zipfile.ZipFile(io.BytesIO(Aws().client("s3").get_object(Bucket=outputs.bucket, Key=key)["Body"].read()))
    (function,) = account.client("lambda").list_functions()["Functions"]
    assert function["Handler"].rpartition(".")[0].replace(".", "/") + ".py" in code.namelist()
    assert function["Environment"]["Variables"]["ORCHESTRATOR_BUCKET"] == outputs.bucket
    rules = account.client("events").list_rules()["Rules"]
    assert sorted(rule.get("ScheduleExpression") or "event" for rule in rules) == ["event", "rate(5 minutes)"]
    assert "up to date" in run_verb("setup").stdout

    monkeypatch.setattr(readiness, "docker_problem", lambda **_: "not needed here")

    def doctor():
        checks = json.loads(run_verb("doctor", "--json").stdout)
        return next(f"{check['state']}: {check['detail']}" for check in checks if check["subject"] == "supervisor")

    assert doctor() == "ok: deployed, current and running"
    with monkeypatch.context() as an_hour_later:
        now = time.time
        an_hour_later.setattr(time, "time", lambda: now() + 3600)
        assert "warning: the supervisor has not run for 1h" in doctor()
    monkeypatch.setattr(supervisor, "package_version", lambda: "9.0.0_1.45.0_abc")
    assert "warning: the supervisor is older than this client" in doctor()
    monkeypatch.setattr(supervisor, "package_version", lambda: "0.0.1_1.45.0_abc")
    assert doctor().startswith("ok")
    with pytest.raises(UsageError, match="a later release deployed"):
        run_verb("setup")
    assert "only while a client follows" in " ".join(run_verb("setup", "--no-supervisor", "--dry-run").stderr.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--email", "a@example.com"], "add --supervisor"),
        (["--supervisor", "--email", "a@example.com,b@example.com"], "one address"),
        (["--topic", "alerts"], "the ARN"),
    ],
)
def test_mistakes_in_the_supervisors_options(arguments, message):
    with pytest.raises(UsageError, match=message):
        run_verb("setup", *arguments)
