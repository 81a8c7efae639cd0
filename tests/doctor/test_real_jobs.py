"""The doctor's job as it really runs on the stand-in."""

import getpass
import json
import re
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.doctor.source import script
from tests.support.aws.policies import deny
from tests.support.aws.runner import Runner
from tests.support.rig import NEW_TORCH, needs_rig, rig

pytestmark = pytest.mark.heavy

OBSERVED = ["host", "disks", "sync of links"]


@pytest.fixture
def use_runner(monkeypatch):
    return lambda runner: monkeypatch.setattr(sys.modules["tests.support.aws.account"], "Runner", runner)


def subjects(rows, result):
    return [row["subject"] for row in rows if row["result"] == result]


def test_all_holds_under_the_stacks_own_policies_and_the_account_is_not_named(account):
    account.as_in_the_stack()

    result = account.orchestrator("doctor", "--job", "-y", "--json")

    shown, rows = result.stdout + result.stderr, json.loads(result.stdout)["rows"]
    assert result.returncode == 0, shown
    assert subjects(rows, "not checked") == ["GPUs", "NCCL", "EFA"]
    assert subjects(rows, "observed") == OBSERVED
    assert re.search(r"^held +restart +\d+ s after a rank was killed", result.stderr, re.MULTILINE)
    assert account.denied() == set()
    (job,) = account.jobs.values()
    assert (job.status, job.request["StoppingCondition"]["MaxRuntimeInSeconds"]) == ("Completed", 900)
    for detail in ("123456789012", account.bucket, "arn:", "s3://", "10.77.", "ip-10", "/tmp/", getpass.getuser()):
        assert detail not in shown


def test_each_planted_difference_marks_its_own_row(account, use_runner, tmp_path):
    class Planted(Runner):
        def configure(self, host):
            super().configure(host)
            host.configure("inputdataconfig.json", {})

        def variables(self, host):
            planted = {"PYTHONPATH": Path(__file__).with_name("planted"), "MEETING_FOLDER": tmp_path}
            return super().variables(host) | planted | {"AWS_REGION": "eu-west-1"}

        def send_line(self, host, stream, text):
            if (host.name, text) != ("algo-2", f"[prepare] {script.NUMBERED_PREFIX}7"):
                super().send_line(host, stream, text.encode()[:16384].decode(errors="replace"))

        def read_metrics(self, text):
            super().read_metrics(f"a stamp comes first {text}")

        def files_to_archive(self, part):
            return [entry for entry in super().files_to_archive(part) if entry.name != "algo-2.bin"]

    account.as_in_the_stack()
    account.execution_role.statements.append(deny("s3:DeleteObject"))
    use_runner(Planted)

    checkup = orchestrator.doctor_job()

    assert {row.subject: row.detail for row in checkup.rows if row.result == "differed"} == {
        "contract files": "; ".join(
            f"inputdataconfig.json lacks orchestrator-{name}" for name in ("agent", "plan", "source")
        ),
        "variables": "AWS_REGION has another value",
        "all-reduce": "rank 0 got 1 for 3; rank 1 got 2 for 3",
        "hang watch": "the agent on algo-1 saw no collective; the agent on algo-2 saw no collective",
        "logs": "algo-2 lacks 1 of 500 numbered lines",
        "long lines": "a line of 45,000 bytes broke off after 16,373 bytes",
        "metrics": "an expression with `^` found nothing, so the console will not chart `metrics`",
        "sync deletes": "a file that was deleted on the node is still in S3; the role may lack s3:DeleteObject",
        "model archive": "algo-2.bin is missing",
    }
    assert subjects(checkup.to_dict()["rows"], "not checked") == ["GPUs", "NCCL", "EFA"]
    assert not checkup.passed


@needs_rig()
@pytest.mark.thorough(brief=0)
def test_a_gpu_type_runs_nccl_and_is_judged_from_its_output_when_logs_are_denied(account, use_runner):
    account.as_in_the_stack()
    account.submitter.statements.append(deny("logs:*"))
    with rig(NEW_TORCH, gpus=1) as (account.python, variables):

        class OnGpus(Runner):
            def variables(self, host):
                return (
                    super().variables(host) | variables | {"PATH": f"{Path(account.python).parent}:{variables['PATH']}"}
                )

        use_runner(OnGpus)
        result = account.orchestrator("doctor", "--job", "--instance", "ml.g4dn.xlarge", "-y", "--json")

    rows = json.loads(result.stdout)["rows"]
    details = {row["subject"]: row["detail"] for row in rows}
    # The rig has no boto3, which AWS's image should have.
    assert (result.returncode, subjects(rows, "differed")) == (1, ["image", "logs"]), result.stderr
    assert subjects(rows, "not checked") == ["hang watch", "log order", "long lines", "log delay", "EFA"]
    assert details["all-reduce"] == "the right sum over 2 ranks, on nccl"
    assert details["EFA"] == "the instance has no EFA device"
    assert "-cu" in details["image"]
    assert "123456789012" not in result.stdout + result.stderr
