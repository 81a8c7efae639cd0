"""Jobs that really run on the stand-in, from nothing but their request and the bucket."""

import json
import os
import re
import subprocess
import sys

import pytest

from orchestrator import attach, load_job, submit
from orchestrator.aws.sdk import sdk_session
from orchestrator.backends.local.requirements import cached_environment
from orchestrator.job.request.agent import build_agent
from orchestrator.job.request.bundle import source_files, write_bundle
from tests.support.command import orchestrator, orchestrator_json, write_job
from tests.support.hosts import wait_for
from tests.support.interruptions import TORCHLESS
from tests.support.jobs import REPOSITORY

pytestmark = pytest.mark.heavy

JOBS = REPOSITORY / "jobs"

SUMS_RANKS = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
with open(os.environ["SM_MODEL_DIR"] + "/model.json", "w") as model:
    json.dump({"total": total.item(), "arguments": sys.argv[1:]}, model)
dist.destroy_process_group()
"""

WAITS_TO_BE_INTERRUPTED = """
import os, pathlib, time
checkpoint = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "step.txt")
if checkpoint.exists():
    print("going on from", checkpoint.read_text())
    pathlib.Path(os.environ["SM_MODEL_DIR"], "model.txt").write_text(checkpoint.read_text())
else:
    print("starting from nothing")
    while os.environ["RANK"] == "0" and not os.path.exists("/opt/ml/input/data/may-save"):
        time.sleep(0.1)
    if os.environ["RANK"] == "0":
        checkpoint.write_text("step 7")
    time.sleep(600)
"""


def model_of(name, folder):
    run = attach(name)
    assert run.wait().state == "completed", "\n".join(line.text for line in run.logs())
    assert run.download(folder) == []
    return json.loads((folder / "model/model.json").read_text())


@pytest.mark.timeout(1800)  # the first run on a machine also installs the requirements
@pytest.mark.thorough(brief=0)  # CI trains it on local nodes, and runs smaller jobs here
def test_yolo_from_submit_to_download(account, tmp_path):
    with (tmp_path / "source.tar.gz").open("wb") as bundle:
        write_bundle(source_files(JOBS / "yolo"), bundle)
    account.python = cached_environment(tmp_path / "source.tar.gz", "requirements.txt", print) / "bin/python"
    settings = [*account.settings, "--set", "hyperparameters.epochs=1"]

    shown = orchestrator("submit", JOBS / "yolo.yaml", "--name", "yolo", *settings).stdout
    orchestrator("download", "yolo", tmp_path / "results")

    assert "$1.00 an hour" in shown
    assert re.findall(r"==> (\w+)", shown) == ["Starting", "Downloading", "Training", "Uploading", "Completed"]
    first, second = re.findall(r"world_size=2 weights=(\w+)", shown)
    assert first == second
    model = tmp_path / "results/model"
    assert sorted(os.listdir(model)) == ["best.onnx", "best.pt", "metrics.json"]
    assert "mAP50" in json.loads((model / "metrics.json").read_text())  # one epoch is too few to judge it
    assert "last.pt" in attach("yolo").backend.checkpoints("yolo")


@pytest.mark.parametrize("spot", [True, False], ids=["spot", "retry"])
def test_logs_and_status_span_a_spot_interruption_or_a_retry(account, tmp_path, spot):
    keys = {"spot": True} if spot else {"env": TORCHLESS}
    job = write_job(tmp_path, WAITS_TO_BE_INTERRUPTED, instance="ml.m5.large", nodes=2, **keys)
    run = submit(load_job(job, account.settings[1::2]))
    command = [sys.executable, "-m", "orchestrator", "logs", run.name, "-f"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as logs_process:
        wait_for(lambda: sum("from nothing" in line.text for line in run.logs()) == 2)
        (account.runners[run.name].hosts[0].root / "input/data/may-save").touch()
        wait_for(lambda: {"step.txt", ".orchestrator/state.json"} <= run.backend.checkpoints(run.name).keys())
        (account.jobs[run.name].interrupt if spot else account.jobs[run.name].break_down)()
        followed = logs_process.communicate()[0]

    assert logs_process.returncode == 0, followed
    for rank in (0, 1):
        printed = re.findall(rf"rank {rank}\W+(starting from nothing|going on from step 7)", followed)
        assert printed == ["starting from nothing", "going on from step 7"]
    status = orchestrator_json("status", run.name)
    assert (status["state"], status["attempts"], status["verdict"]) == ("completed", 2, None)
    assert ("Interrupted" in [phase.name for phase in run.describe().phases]) == spot
    assert any("InternalServerError" in note for note in status["notes"]) != spot


def test_a_job_of_the_sdks_own_model_trainer(account, tmp_path, monkeypatch):
    opt_out = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}
    (tmp_path / "config.yaml").write_text(json.dumps(opt_out))
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("SAGEMAKER_VALIDATE_ROLE", "false")  # moto cannot simulate a policy
    from sagemaker.core.training.configs import Compute, InputData, OutputDataConfig
    from sagemaker.train import ModelTrainer

    account.s3.put_object(Bucket=account.bucket, Key="code/train.py", Body=SUMS_RANKS)
    ModelTrainer(
        sagemaker_session=sdk_session(account.region),
        role=account.role,
        training_image=account.image,
        compute=Compute(instance_type="ml.m5.large", instance_count=2),
        hyperparameters={"sagemaker_program": "train.py", "epochs": 3, "optimizer": "adam"},
        output_data_config=OutputDataConfig(s3_output_path=f"s3://{account.bucket}/results"),
    ).train([InputData(channel_name="code", data_source=f"s3://{account.bucket}/code/")], wait=False, logs=False)

    (name,) = account.jobs
    assert model_of(name, tmp_path) == {"total": 3, "arguments": ["--epochs", "3", "--optimizer", "adam"]}


def test_a_job_of_bare_boto3_with_container_arguments(account, tmp_path):
    account.s3.put_object(Bucket=account.bucket, Key="code/agent.pyz", Body=build_agent())
    account.s3.put_object(Bucket=account.bucket, Key="code/train.py", Body=SUMS_RANKS)
    source = {"S3DataType": "S3Prefix", "S3Uri": f"s3://{account.bucket}/code/"}
    account.client("sagemaker").create_training_job(
        TrainingJobName="bare",
        RoleArn=account.role,
        AlgorithmSpecification={
            "TrainingImage": account.image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ["python3", "/opt/ml/input/data/code/agent.pyz"],
            "ContainerArguments": ["--hang-timeout", "10m", "--", "/opt/ml/input/data/code/train.py", "--lr", "1e-3"],
        },
        InputDataConfig=[{"ChannelName": "code", "DataSource": {"S3DataSource": source}}],
        OutputDataConfig={"S3OutputPath": f"s3://{account.bucket}/results"},
        ResourceConfig={"InstanceType": "ml.m5.large", "InstanceCount": 2, "VolumeSizeInGB": 30},
        StoppingCondition={"MaxRuntimeInSeconds": 600},
    )
    assert model_of("bare", tmp_path) == {"total": 3, "arguments": ["--lr", "1e-3"]}
