import io
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.plan import Plan
from orchestrator.job.assemble import resumed_submission
from orchestrator.job.request.agent import build_agent
from orchestrator.job.request.stored import read_stored_job
from tests.support.jobs import channels, submission_of, write_files, write_job

JOB = "inputs: {train: data}\nhyperparameters: {epochs: 3, tag: '007', optim: {lr: 1.10}, unset: null}\nspot: true"


@pytest.fixture
def old(tmp_path):
    """A submission whose files are gone."""
    write_files(tmp_path / "gone", {"data/a.txt": "a", "data/.gitignore": "*"})
    submission = submission_of(write_job(tmp_path / "gone", JOB))
    shutil.rmtree(tmp_path / "gone")
    return submission


def stored(submission):
    return next(upload.files["job.json"] for upload in submission.uploads if "job.json" in upload.files)


def test_each_upload_is_a_channel(old):
    assert {upload.channel: sorted(upload.files) for upload in old.uploads} == {
        "orchestrator-agent": ["agent.pyz"],
        "orchestrator-plan": ["job.json", "plan.json"],
        "orchestrator-source": ["source.tar.gz"],
        "train": [".gitignore", "a.txt"],
    }
    sent = {name: channel["DataSource"]["S3DataSource"]["S3Uri"] for name, channel in channels(old.request).items()}
    assert sent == {upload.channel: upload.uri for upload in old.uploads}
    assert Plan.from_json(old.uploads[1].files["plan.json"]) == old.plan


def test_a_resume_without_changes_differs_only_in_what_is_the_runs_own(old):
    new = resumed_submission(stored(old), old.request, [], "run-2")
    assert new.plan == old.plan
    assert channels(new.request) == channels(old.request)
    differing = {key for key in old.request if new.request[key] != old.request[key]}
    assert differing == {"TrainingJobName", "CheckpointConfig", "Environment"}


def test_a_resume_takes_overrides_and_keeps_code_and_inputs(old, tmp_path):
    write_files(tmp_path, {"more/b.txt": "b"})
    overrides = ["nodes=4", "spot=false", "hyperparameters.optim.eps=0.10", f"inputs.more={tmp_path}/more"]
    new = resumed_submission(stored(old), old.request, overrides, "run-2")
    again = resumed_submission(stored(new), new.request, [], "run-3")
    assert [upload.channel for upload in new.uploads] == ["orchestrator-agent", "orchestrator-plan", "more"]
    for request in (new.request, again.request):
        assert request["ResourceConfig"]["InstanceCount"] == 4
        assert "MaxWaitTimeInSeconds" not in request["StoppingCondition"]
        assert request["HyperParameters"] == {"epochs": "3", "tag": "007", "optim": '{"lr": 1.10, "eps": 0.10}'}
        assert all(channels(request)[name] == channels(old.request)[name] for name in ("train", "orchestrator-source"))


def test_a_resume_never_shares_a_raw_checkpoint_prefix_with_the_original(tmp_path):
    old = submission_of(write_job(tmp_path, "sagemaker: {CheckpointConfig: {S3Uri: 's3://acme/fixed/'}}"))
    new = resumed_submission(stored(old), old.request, [], "run-2")
    assert old.request["CheckpointConfig"]["S3Uri"] == "s3://acme/fixed/"
    assert new.request["CheckpointConfig"]["S3Uri"].startswith("s3://acme/orchestrator/checkpoints/run-2/")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("source=.", "cannot change"),
        ("image=a:2", "cannot change"),
        ("nodez=1", "nodes"),
        ("warm_pool=5m", "spot"),
        ("vpc=true", "subnets"),
    ],
)
def test_what_a_resume_refuses(old, override, expected):
    with pytest.raises(UsageError, match=f"--set .*{expected}"):
        resumed_submission(stored(old), old.request, [override], "run-2")


@pytest.mark.parametrize(("data", "expected"), [(b"{", "damaged"), (json.dumps({"version": 2}).encode(), "upgrade")])
def test_a_stored_job_that_cannot_be_read(old, data, expected):
    with pytest.raises(OrchestratorError, match=expected):
        resumed_submission(data, old.request, [], "run-2")


def test_the_zipapp_holds_node_code_only_and_no_dates():
    entries = zipfile.ZipFile(io.BytesIO(build_agent())).infolist()
    tops = {"/".join(entry.filename.split("/")[:2]).removeprefix("orchestrator/") for entry in entries}
    assert tops == {"__main__.py", "__init__.py", "contract", "diagnosis", "node"}
    assert not any("diagnosis/logs/" in entry.filename for entry in entries)
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


def test_the_agent_verb_writes_a_zipapp_that_needs_only_the_standard_library(tmp_path):
    subprocess.run([sys.executable, "-m", "orchestrator", "agent", tmp_path], check=True, capture_output=True)
    result = subprocess.run([sys.executable, "-I", "-S", tmp_path / "agent.pyz", "--help"], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"--procs-per-node" in result.stdout


def test_a_stored_job_from_before_a_field_of_the_target_existed_gets_its_default(old):
    record = json.loads(stored(old))
    del record["target"]["subnets"]
    record["target"]["from_a_later_release"] = 1
    assert read_stored_job(json.dumps(record).encode())[1].subnets == ()
