"""The supervisor function's real package, in an interpreter that has nothing else but an old boto3."""

import io
import json
import os
import queue
import signal
import subprocess
import sys
import zipfile

import pytest
from cfnlint.decode import cfn_yaml

from orchestrator import attach, load_job, submit
from orchestrator.aws.stack_changes import template
from orchestrator.aws.supervisor import build_package, package_version
from orchestrator.contract.checkpoints import manifest_keys
from tests.support.command import orchestrator, write_job
from tests.support.hosts import wait_for
from tests.support.nodes import SCRIPTS

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning:moto")]

# From early 2024: without conditional writes to S3, training plans or lists of instance types.
OLD_BOTO3 = ("boto3==1.34.42", "botocore==1.34.42")
# As Lambda's runtime does: the package comes before the runtime's own libraries.
RUNTIME = """import importlib, json, sys
sys.path[:0] = sys.argv[1:3]
module, _, name = sys.argv[3].rpartition(".")
getattr(importlib.import_module(module), name)(json.loads(sys.argv[4]), None)"""
# So that the node dies in mid-training, however slow this machine is.
MARK_TIME = """def mark_time():
    while True:
        dist.all_reduce(torch.zeros(1))
        time.sleep(0.1)
"""


@pytest.fixture
def invoke(account, tmp_path):
    account.as_in_the_stack(supervisor=package_version())
    zipfile.ZipFile(io.BytesIO(build_package())).extractall(tmp_path / "task")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", tmp_path / "runtime"]
    subprocess.run([*install, *OLD_BOTO3], check=True, capture_output=True)
    deployed = cfn_yaml.loads(template())["Resources"]["Supervisor"]["Properties"]
    assert deployed["Environment"]["Variables"].keys() == {"ORCHESTRATOR_BUCKET", "ORCHESTRATOR_HOME"}
    variables = {"ORCHESTRATOR_BUCKET": account.bucket, "ORCHESTRATOR_HOME": str(tmp_path / "lambda")}
    variables |= account.env | {"AWS_ACCESS_KEY_ID": account.supervisor_key, "AWS_REGION": account.region}
    variables |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}

    def invoke(event):
        arguments = [tmp_path / "task", tmp_path / "runtime", deployed["Handler"], json.dumps(event)]
        subprocess.run([sys.executable, "-IS", "-c", RUNTIME, *arguments], env=variables, check=True)

    return invoke


@pytest.mark.timeout(900)
def test_it_carries_a_job_through_a_dead_node_and_a_capacity_error(account, invoke, tmp_path):
    sqs, ended = account.client("sqs"), queue.SimpleQueue()
    inbox = sqs.create_queue(QueueName=account.bucket)["QueueUrl"]
    endpoint = f"arn:aws:sqs:us-east-1:123456789012:{account.bucket}"
    account.client("sns").subscribe(TopicArn=account.topic, Protocol="sqs", Endpoint=endpoint)
    account.training.on_end = lambda job: ended.put(job.name)
    keys = {"instance": "ml.m5.large", "nodes": 2, "checkpoints": {"sync": "agent"}}
    keys["train"] = "train.py --steps 30 --save-every 10"
    job = write_job(tmp_path, (SCRIPTS / "ddp.py").read_text(), **keys)
    undisturbed = submit(load_job(job), on="local")

    keys |= {"relaunch": {"fallback": [{"instance": ["ml.c5.xlarge", "ml.m5.xlarge"]}]}, "budget": 10, "notify": "sns"}
    keys["train"] += " --fault 0:0:15:mark_time --fault 0:1:15:mark_time"
    write_job(tmp_path, MARK_TIME + (SCRIPTS / "ddp.py").read_text(), **keys)
    assert "warning" not in orchestrator("submit", job, "--name", "run", "-d").stderr
    wait_for(lambda: manifest_keys(attach("run").jobs.checkpoints()), 200)
    account.runs_jobs = False
    account.runners["run"].hosts[1].signal_all(signal.SIGKILL)
    event = {"detail": {"TrainingJobName": ended.get(timeout=300)}}
    invoke(event), invoke(event)
    assert len(account.jobs) == 2, account.jobs["run"].state["FailureReason"]

    account.runs_jobs = True
    list(account.jobs.values())[1].lack_capacity()
    ended.get()  # this event is lost, so it is the timer that finds out
    invoke({"detail-type": "Scheduled Event", "detail": {}})
    invoke({"detail": {"TrainingJobName": ended.get(timeout=300)}})

    run = attach("run")
    assert [(job["instance"], job["reason"]) for job in run.status().jobs] == [
        ("ml.m5.large", "node-lost"),
        ("ml.m5.large", "capacity"),
        ("ml.c5.xlarge", None),
    ]
    assert undisturbed.wait().state == run.status().state == "completed"
    ours, theirs = (
        [json.loads(line.text.partition("RESULT ")[2]) for line in one.logs() if "RESULT " in line.text]
        for one in (run, undisturbed)
    )
    assert [(result["world"], result["first"]) for result in ours] == [(2, 10), (2, 10)]
    assert {result["weights"] for result in ours} == {result["weights"] for result in theirs} and len(theirs) == 2
    run.download(tmp_path / "ours"), undisturbed.download(tmp_path / "theirs")
    assert (tmp_path / "ours/model/model.pt").read_bytes() == (tmp_path / "theirs/model/model.pt").read_bytes()

    messages = sqs.receive_message(QueueUrl=inbox, MaxNumberOfMessages=10)["Messages"]
    subjects = [json.loads(message["Body"])["Subject"] for message in messages]
    assert [one for one in subjects if "stalled" not in one] == [
        "run was relaunched",
        "run was relaunched",
        "run completed",
    ]
    assert account.supervisor_role.denied == [] and account.denied() == set()
