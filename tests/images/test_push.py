"""Pushes of tiny images, by the real Docker to a real registry. The full-size one is in test_image.py."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from orchestrator.aws.clients import Aws
from orchestrator.aws.ecr import image_exists
from orchestrator.aws.stack import StackOutputs
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.progress import no_progress
from orchestrator.images import push
from orchestrator.images.push import push_job_image
from orchestrator.images.registry import ATTEMPTS
from orchestrator.job.loading import load_job
from tests.support.aws import Account
from tests.support.docker import tiny_image
from tests.support.ecr import Repository

pytestmark = pytest.mark.xdist_group("registry")  # `docker login` rewrites one file


def push_image(image, **options):
    return push_job_image(None, Aws(), no_progress, image=image, **options)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0)


@pytest.fixture
def job_file(tmp_path):
    folder = tmp_path / "my jöb"
    folder.mkdir()
    (folder / "train.py").write_text("print('first')")
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY train.py /\n")
    (folder / "job.yaml").write_text("name: Parts\nsource: .\ntrain: train.py\nimage: {dockerfile: Dockerfile}\n")
    return folder / "job.yaml"


def test_the_verb_prints_only_the_uri_and_shows_the_password_nowhere(ecr, job_file, tmp_path):
    spy = tmp_path / "bin" / "docker"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\nexec {shutil.which("docker")} "$@"\n')
    spy.chmod(0o755)
    environment = {**os.environ, "PATH": f"{spy.parent}:{os.environ['PATH']}"}

    command = [sys.executable, "-m", "orchestrator", "push", job_file]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    (digest,) = ecr.repositories["orchestrator/parts"].tags.values()
    assert done.stdout == f"{ecr.host}/orchestrator/parts@{digest}\n"
    assert re.search(r"^  [0-9a-f]{12}: Pushed", done.stderr, re.M)
    assert "warning" not in done.stderr
    calls = spy.with_suffix(".calls").read_text()
    assert f"login --username AWS --password-stdin {ecr.host}" in calls
    assert ecr.password not in calls + done.stderr

    again = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    assert (again["uri"], again["changed"]) == (done.stdout.strip(), False)


@pytest.mark.parametrize("buildkit", ["0", "1"])
def test_only_a_changed_image_is_pushed_again(ecr, job_file, monkeypatch, buildkit):
    monkeypatch.setenv("DOCKER_BUILDKIT", buildkit)
    first, second = (push_job_image(load_job(job_file), Aws(), no_progress) for _ in range(2))
    assert (first.changed, second.changed, second.uri) == (True, False, first.uri)
    assert ecr.calls.count("PutImage") == ecr.calls.count("CreateRepository") == 1

    job_file.with_name("train.py").write_text("print('second')")
    third = push_job_image(load_job(job_file), Aws(), no_progress)
    assert third.changed and third.uri != first.uri and not third.warnings


def test_the_stacks_repository_is_used_without_permission_to_create_one(ecr, monkeypatch):
    ecr.repositories["orchestrator"] = Repository()
    ecr.denied.add("CreateRepository")
    monkeypatch.setattr(push, "stack_outputs", lambda _: StackOutputs("role", "bucket", f"{ecr.host}/orchestrator"))
    assert push_image(tiny_image()).uri.startswith(f"{ecr.host}/orchestrator@sha256:")


def test_a_mutable_tag_moves_to_the_new_image(ecr):
    push_image(tiny_image(), repository="parts", tag="v1")
    moved = push_image(tiny_image(), repository="parts", tag="v1")
    assert moved.changed and moved.uri.endswith(ecr.repositories["parts"].tags["v1"])


def test_the_digest_is_ours_even_if_someone_moves_the_tag_right_after_the_push(ecr, monkeypatch):
    theirs = push_image(tiny_image(), repository="parts", tag="theirs").uri.partition("@")[2]
    tags, follow, pushed = ecr.repositories["parts"].tags, push.follow, []

    def push_and_lose_the_tag(*arguments, **options):
        output = follow(*arguments, **options)
        pushed.append(tags["v1"])
        tags["v1"] = theirs
        return output

    monkeypatch.setattr(push, "follow", push_and_lose_the_tag)
    ours = push_image(tiny_image(), repository="parts", tag="v1").uri.partition("@")[2]
    assert [ours] == pushed != [theirs]


def test_an_immutable_tag_takes_the_same_image_again_and_no_other(ecr):
    ecr.repositories["parts"] = Repository(immutable=True)
    image = tiny_image()
    first = push_image(image, repository="parts", tag="v1")
    assert push_image(image, repository="parts", tag="v1").uri == first.uri
    with pytest.raises(OrchestratorError, match=r"'v1' already names another image.*immutable; choose another --tag"):
        push_image(tiny_image(), repository="parts", tag="v1")
    assert ecr.calls.count("PutImage") == 1


def test_an_immutable_clash_that_only_the_registry_sees(ecr):
    ecr.repositories["parts"] = Repository(immutable=True, tags={"v1": "taken while we were pushing"})
    with pytest.raises(OrchestratorError, match="'v1' already names another image"):
        push_image(tiny_image(), repository="parts", tag="v1")


@pytest.mark.parametrize("tag", [None, "v1"])
@pytest.mark.parametrize("fault", ["unavailable", "answer-lost"])
def test_a_transient_failure_is_retried(ecr, no_waiting, fault, tag):
    ecr.repositories["parts"] = Repository(immutable=True)
    ecr.manifest_faults = [fault]
    pushed = push_image(tiny_image(), repository="parts", tag=tag)
    assert pushed.uri == f"{ecr.host}/parts@{ecr.repositories['parts'].tags[pushed.tag]}"
    assert ecr.calls.count("PutImage") == 2


def test_retries_end(ecr, no_waiting):
    ecr.manifest_faults = ["unavailable"] * 50
    with pytest.raises(OrchestratorError, match=rf"failed {ATTEMPTS} times \(.*503.*layers that arrived are kept"):
        push_image(tiny_image())


@pytest.mark.parametrize("action", ["DescribeRepositories", "CreateRepository", "GetAuthorizationToken", "PutImage"])
def test_denied_access_names_the_action_and_is_not_retried(ecr, action):
    ecr.denied.add(action)
    with pytest.raises(OrchestratorError, match=f"access denied.*ecr:{action}.*administrator"):
        push_image(tiny_image())
    assert ecr.calls.count(action) == 1


def test_an_oci_index_is_warned_of(ecr):
    image = tiny_image()
    digest = push_image(image, repository="parts").uri.partition("@")[2]
    ecr.repositories["parts"].manifests[digest]["mediaType"] = "application/vnd.oci.image.index.v1+json"
    (warning,) = push_image(image, repository="parts").warnings
    assert "oci.image.index" in warning and "--provenance=false" in warning


def test_an_arm_image_is_refused_before_aws_is_called(ecr):
    with pytest.raises(OrchestratorError, match=r"is for linux/arm64.*--platform linux/amd64"):
        push_image(tiny_image("arm64"))
    assert ecr.calls == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "orchestrator-test-absent"}, "has no image 'orchestrator-test-absent'"),
        ({"image": "--help"}, "has no image '--help'"),
        ({"image": "a", "base": "b"}, "give one of them"),
        ({"repository": "Parts"}, "not a repository's name"),
        ({"repository": "parts:7"}, "no registry or tag"),
        ({"tag": "-x"}, "not a tag"),
    ],
)
def test_mistaken_options(ecr, options, message):
    with pytest.raises(UsageError, match=message):
        push_job_image(None, Aws(), no_progress, **options)
    assert ecr.calls == []


@pytest.mark.parametrize("buildkit", ["0", "1"])
def test_a_failed_build_names_the_dockerfile_and_the_cause(ecr, job_file, monkeypatch, buildkit):
    monkeypatch.setenv("DOCKER_BUILDKIT", buildkit)
    job_file.with_name("Dockerfile").write_text("FROM scratch\nCOPY absent.txt /\n")
    with pytest.raises(OrchestratorError, match=r"(?s)did not build; correct .*Dockerfile.*absent\.txt"):
        push_job_image(load_job(job_file), Aws(), no_progress)
    assert "PutImage" not in ecr.calls


def test_image_exists(ecr):
    pushed = push_image(tiny_image(), repository="team/parts", tag="latest")
    host, digest = "123456789012.dkr.ecr.eu-west-1.amazonaws.com", pushed.uri.partition("@")[2]
    expected = {
        f"{host}/team/parts": True,
        f"{host}/team/parts@{digest}": True,
        f"{host}/team/parts:other@{digest}": True,
        f"{host}/team/parts:other": False,
        f"{host}/absent:latest": False,
        "pytorch/pytorch:latest": None,
    }
    assert {uri: image_exists(Aws(), uri) for uri in expected} == expected


def test_submit_pushes_the_jobs_image_and_pins_its_digest(ecr, job_file):
    # To SageMaker, the stand-in's address is that of a private registry.
    private = "sagemaker.AlgorithmSpecification.TrainingImageConfig.TrainingRepositoryAccessMode=Vpc"
    with Account() as account:
        done = account.orchestrator(
            "submit", job_file, *account.settings, "--set", private, "--set", "instance=ml.m5.large", "--stage-only"
        )
    assert done.returncode == 0, done.stderr
    (digest,) = ecr.repositories["orchestrator/parts"].tags.values()
    assert (
        json.loads(done.stdout)["AlgorithmSpecification"]["TrainingImage"] == f"{ecr.host}/orchestrator/parts@{digest}"
    )
