"""How long `list` and `compare` take among 2,000 runs, on this machine and on the stand-in for SageMaker."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orchestrator
from orchestrator.backends.machine.folder import RunFolder
from tests.support.aws import Account
from tests.support.command import write_job
from tests.support.scripted import scripted_run

FEW, MANY, LINES = 500, 2000, 200

_KEYS = {"metrics": {"loss": "loss=([0-9.]+)"}, "train": "train.py ${hyperparameters}", "hyperparameters": {"lr": 1}}


def main() -> None:
    with tempfile.TemporaryDirectory() as home, Account() as account:
        os.environ.update(account.env, ORCHESTRATOR_HOME=home)
        account.runs_jobs = False
        agent = f"for step in range({LINES}): print(f'[rank 0] loss={{1 / (step + 1)}}')"
        scripted_run(Path(home), agent, "local-0", nodes=1, **_KEYS).wait()
        job = write_job(Path(home), "", instance="ml.m5.large", **_KEYS)
        orchestrator.submit(orchestrator.load_job(job, account.settings[1::2]), name="cloud-0")
        account.jobs["cloud-0"].enter("Completed")
        seconds: dict[str, list[float]] = {}
        for first, count in ((1, FEW), (FEW, MANY)):
            for number in range(first, count):
                _add_runs(account, number)
            for name, arguments in _commands(count).items():
                account.server.calls.clear()
                seconds.setdefault(name, []).append(_seconds(arguments))
                calls = f", {len(account.server.calls)} calls besides S3" * ("SageMaker" in name)
                growth = f"; {seconds[name][-1] / seconds[name][0]:.1f}x that of {FEW}" * (count == MANY)
                print(f"{count} runs, {name}: {seconds[name][-1]:.1f} s{calls}{growth}", flush=True)


def _add_runs(account: Account, number: int) -> None:
    shutil.copytree(RunFolder.named("local-0").path, RunFolder.named(f"local-{number}").path)
    request = account.jobs["cloud-0"].request | {"TrainingJobName": f"cloud-{number}"}
    account.jobs[f"cloud-{number}"] = job = type(account.jobs["cloud-0"])(request, account.region)
    job.enter("Completed", FinalMetricDataList=[{"MetricName": "loss", "Value": 1 / number}])


def _commands(count: int) -> dict[str, list[str]]:
    commands = {}
    for where, on, stem in (("here", "local", "local"), ("on SageMaker", "sagemaker", "cloud")):
        names = [f"{stem}-{number}" for number in range(count)]
        commands[f"list {where}"] = ["list", "--on", on]
        commands[f"list all {where}"] = ["list", "--on", on, "--limit", str(count)]
        commands[f"compare five {where}"] = ["compare", *names[:5], "--by", "loss"]
        commands[f"compare all {where}"] = ["compare", *names, "--by", "loss"]
    return commands


def _seconds(arguments: list[str]) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "orchestrator", *arguments], capture_output=True, check=True)
    return time.monotonic() - began


if __name__ == "__main__":
    main()
