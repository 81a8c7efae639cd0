"""Job files in a test's own folder, and what they turn into."""

from pathlib import Path
from textwrap import dedent

import pytest

from orchestrator.contract.errors import UsageError
from orchestrator.job.assemble import make_submission
from orchestrator.job.loading import load_job
from orchestrator.job.request.submission import Target

REPOSITORY = Path(__file__).parents[2]
TARGET = Target("us-east-1", "arn:aws:iam::123456789012:role/train", "acme", "acme/image:1")
HEAD = "name: parts\nsource: src\ninstance: ml.g5.xlarge\ntrain: train.py\n"
EVERYTHING = """
    nodes: 5
    procs_per_node: 1
    spot: true
    max_runtime: 12h
    max_wait: 1d6h
    volume_size: 200GB
    vpc: {subnets: [subnet-1, subnet-2], security_groups: sg-1}
    tags: {team: vision é}
    inputs:
      plain: s3://acme/a/
      fast: {from: "s3://acme/b/", mode: FastFile, sharded: true}
      lustre: {fsx: fs-0123456789abcdef0, directory: /mount/c, writable: true}
      shared: {efs: fs-01234567, directory: /d}
    env: {MODE: offline}
    secrets: {TOKEN: "secretsmanager:token"}
    resume: {from: "last*.pt", args: "--resume ${checkpoint}"}
    hang_timeout: off
    transport: {test_first: true}
    metrics: {loss: 'loss=([0-9.]+)'}
    sagemaker:
      RetryStrategy: {MaximumRetryAttempts: 2}
      EnableInterContainerTrafficEncryption: true
      Environment: {RAW: 007}
      Tags: [{Key: raw, Value: 1}]
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_job(folder, text="", head=HEAD):
    """With the usual head, `text` starts on line 5."""
    write_files(folder, {"src/train.py": "", "job.yaml": head + dedent(text).lstrip("\n")})
    return folder / "job.yaml"


def submission_of(file, *overrides, on="sagemaker", name="run-1"):
    return make_submission(load_job(file, overrides, on=on), TARGET, name)


def mistakes(file, *overrides, on="sagemaker"):
    """The lines of the message, with the file's folder taken out."""
    with pytest.raises(UsageError) as caught:
        submission_of(file, *overrides, on=on)
    lines = str(caught.value).replace(f"{file.parent}/", "").split("\n")
    return lines[1:] or lines


def channels(request):
    return {channel["ChannelName"]: channel for channel in request["InputDataConfig"]}
