import gzip
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from orchestrator.contract.errors import UsageError
from orchestrator.job import instances
from orchestrator.job.checks.service_model import instance_types
from orchestrator.job.names import run_name
from orchestrator.job.request import images
from orchestrator.job.spec.model import Job


def test_the_instance_table_agrees_with_ec2():
    table = Path(find_spec("moto").origin).parent / "ec2/resources/instance_types.json.gz"
    ec2 = json.loads(gzip.decompress(table.read_bytes()))
    compared = 0
    for instance in instance_types():
        if instances.nvme_gigabytes(instance) and (facts := ec2.get(instance.removeprefix("ml."))):
            gpus = sum(gpu["Count"] for gpu in facts.get("GpuInfo", {}).get("Gpus", ()))
            assert (instances.gpu_count(instance), instances.has_gpus(instance)) == (gpus, gpus > 0), instance
            assert instances.nvme_gigabytes(instance) == facts["InstanceStorageInfo"]["TotalSizeInGB"], instance
            assert instances.has_efa(instance) == facts["NetworkInfo"]["EfaSupported"], instance
            compared += 1
    assert compared > 40


def test_the_default_images_are_those_of_the_sdks_table():
    for region in images.ACCOUNTS:
        for gpu in (True, False):
            assert images.default_image(region, gpu=gpu) == images.sdk_image(
                region, gpu=gpu, pytorch=images.DEFAULT_PYTORCH
            )


@pytest.mark.parametrize(
    ("keys", "region", "expected"),
    [
        ({"instance": "ml.m5.large"}, "us-east-1", "/pytorch:2.13-cpu-"),
        ({"instance": ["ml.m5.large", "ml.g9.xlarge"]}, "us-east-1", "/pytorch:2.13-cu"),
        ({"instance": "ml.g5.xlarge"}, "cn-north-1", ".amazonaws.com.cn/pytorch:2.13-cu"),
        ({"instance": "ml.g5.xlarge", "image": {"pytorch": "2.10"}}, "us-east-1", "/pytorch-training:2.10"),
        ({"instance": "ml.m5.large", "image": {"pytorch": "2.12.0"}}, "us-east-1", "/pytorch:2.12-cpu-"),
    ],
)
def test_the_image_matches_instance_version_and_region(keys, region, expected):
    assert expected in images.aws_image(Job(name="a", train="b", **keys), region)


def test_an_image_that_cannot_be_found_says_what_to_do(monkeypatch):
    with pytest.raises(UsageError, match="does not know"):
        images.default_image("us-east-1", gpu=True, pytorch="9.9")
    monkeypatch.setitem(sys.modules, "sagemaker.core", None)
    with pytest.raises(UsageError, match=r"sagemaker-orchestrator\[sagemaker\]"):
        images.default_image("us-east-1", gpu=True, pytorch="2.10")


@pytest.mark.parametrize(
    ("job_name", "start"),
    [("parts", "parts"), ("Café_v1.2 ", "Cafe-v1-2"), ("模型", "job"), ("a" * 41 + "-b" * 99, "a" * 41), ("-", "job")],
)
def test_any_job_name_gives_a_valid_run_name(job_name, start):
    name = run_name(job_name)
    assert re.fullmatch(rf"{start}-[0-9]{{8}}-[0-9]{{6}}-[0-9a-f]{{4}}", name)
    assert run_name("other", name) == name


@pytest.mark.parametrize("given", ["", "a_b", "-a", "a-", "../a", "a" * 64, "a\n"])
def test_a_given_name_must_be_valid(given):
    with pytest.raises(UsageError, match="--name must be"):
        run_name("parts", given)
