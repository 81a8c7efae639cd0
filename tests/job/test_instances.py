"""Instance types that the image does not suit, and instance groups."""

import json

import pytest

from orchestrator import UsageError, load_job
from orchestrator.job.assemble import resumed_submission
from orchestrator.job.request.images import aws_image
from tests.support.jobs import mistakes, submission_of, write_job

HEAD = "name: parts\nsource: src\ntrain: train.py\n"


def groups(**types):
    entries = [{"InstanceGroupName": name, "InstanceType": each, "InstanceCount": 1} for name, each in types.items()]
    return f"sagemaker: {json.dumps({'ResourceConfig': {'InstanceGroups': entries}})}"


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        (groups(loaders="ml.c5.xlarge", trainers="ml.g5.xlarge"), "cu133"),
        (groups(trainers="ml.g5.xlarge", loaders="ml.c5.xlarge"), "cu133"),
        (groups(loaders="ml.c5.xlarge", trainers="ml.m5.xlarge"), "cpu"),
        ("sagemaker: {ResourceConfig: {InstancePreferences: [{InstanceType: ml.g5.xlarge}]}}", "cu133"),
        ("instance: ml.m5.large\nsagemaker: {ResourceConfig: {InstanceType: ml.g5.xlarge}}", "cu133"),
    ],
)
def test_gpus_in_raw_fields_get_the_gpu_image(tmp_path, text, tag):
    assert f"/pytorch:2.13-{tag}-" in aws_image(load_job(write_job(tmp_path, text, head=HEAD)), "us-east-1")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("instance: ml.p2.xlarge\nimage: {pytorch: '2.6'}", "instance: ml.p2.xlarge has K80"),
        ("instance: ml.p3.2xlarge", "instance: ml.p3.2xlarge has V100"),
        ("instance: ml.p3.2xlarge\nimage: {base: default}", "instance: ml.p3.2xlarge has V100"),
        ("instance: [ml.g5.xlarge, ml.p3dn.24xlarge]", "instance: ml.p3dn.24xlarge has V100"),
        (groups(a="ml.c5.xlarge", b="ml.p6e-gb200.36xlarge"), "ResourceConfig: ml.p6e-gb200.36xlarge has Arm"),
    ],
)
def test_a_type_that_aws_image_cannot_run_on_is_refused_on_sagemaker_alone(tmp_path, text, expected):
    file = write_job(tmp_path, text, head=HEAD)
    [line] = mistakes(file)
    assert expected in line
    assert submission_of(file, on="compose") and submission_of(file, "image=mine:1")


def test_an_older_image_still_runs_on_v100(tmp_path):
    assert submission_of(write_job(tmp_path), "instance=ml.p3.2xlarge", "image.pytorch=2.6").warnings == []


@pytest.mark.parametrize("step", ["requirements=r.txt", "prepare=pip install -r r.txt"])
def test_a_job_that_may_install_its_own_torch_is_only_warned_of_old_gpus(tmp_path, step):
    file = write_job(tmp_path)
    (tmp_path / "src/r.txt").write_text("torch==2.4.1")
    [warning] = submission_of(file, "instance=ml.p3.2xlarge", step).warnings
    assert "has V100" in warning
    assert "has Arm" in mistakes(file, "instance=ml.p6e-gb200.36xlarge", step)[0]


def test_a_resume_cannot_move_to_such_a_type(tmp_path):
    old = submission_of(write_job(tmp_path))
    resume = old.uploads[1].files["job.json"], old.request, ["instance=ml.p3.2xlarge"], "run-2"
    with pytest.raises(UsageError, match="V100"):
        resumed_submission(*resume)
    assert resumed_submission(*resume, on="local")


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("[trainers]", None),
        ("null", "ml.c5.xlarge and ml.g5.xlarge would train together"),
        ("[trainer]", "must be a list of the job's instance groups, which are loaders, trainers"),
        ("trainers", "must be a list"),
    ],
)
def test_groups_that_would_not_train_as_meant_warn(tmp_path, chosen, expected):
    file = write_job(tmp_path, groups(loaders="ml.c5.xlarge", trainers="ml.g5.xlarge"), head=HEAD)
    submission = submission_of(file, f"hyperparameters.sagemaker_distribution_instance_groups={chosen}")
    assert [expected in warning for warning in submission.warnings] == [True] * bool(expected)
    assert "RetryStrategy" not in submission.request
