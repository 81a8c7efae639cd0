import json
import uuid
import zipfile

import pytest

from orchestrator.aws.clients import Aws
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.progress import no_progress
from orchestrator.images import build
from orchestrator.images.build import AgentOnBase, OwnDockerfile, build_image, local_name, recipe_for
from orchestrator.images.docker import docker
from orchestrator.job.loading import load_job
from orchestrator.job.request.agent import build_agent
from orchestrator.job.request.images import default_image
from tests.support.docker import agent_image, base_image, tiny_image


def job_with(folder, keys):
    for name in ("train.py", "Dockerfile", "requirements.txt"):
        (folder / name).touch()
    (folder / "job.yaml").write_text(f"name: parts\nsource: .\ntrain: train.py\nrequirements: requirements.txt\n{keys}")
    return load_job(folder / "job.yaml")


def write_wheel(folder, package):
    with zipfile.ZipFile(folder / f"{package}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{package}.py", "ANSWER = 42")
        wheel.writestr(f"{package}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        wheel.writestr(f"{package}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{package}-1.dist-info/RECORD", "")


def layers(image):
    return json.loads(docker("image", "inspect", "--format={{json .RootFS.Layers}}", image.id))


@pytest.mark.parametrize(
    ("keys", "base"),
    [
        ("instance: ml.g5.xlarge", default_image("eu-west-1", gpu=True)),
        ("instance: ml.m5.large\nimage: {base: default}", default_image("eu-west-1", gpu=False)),
        ("image: {base: mine}", "mine"),
    ],
)
def test_the_base_of_a_job(tmp_path, keys, base):
    job = job_with(tmp_path, keys)
    assert recipe_for(job, "eu-west-1") == AgentOnBase(base, tmp_path, "requirements.txt")
    assert recipe_for(job, "eu-west-1", "given").base == "given"


def test_a_job_with_its_own_dockerfile_takes_no_base(tmp_path):
    job = job_with(tmp_path, "image: {dockerfile: Dockerfile}")
    assert recipe_for(job, "eu-west-1") == OwnDockerfile(tmp_path / "Dockerfile", tmp_path)
    with pytest.raises(UsageError, match="FROM"):
        recipe_for(job, "eu-west-1", "given")


@pytest.mark.heavy
def test_a_job_that_names_an_earlier_result_builds_on_the_same_base_again(tmp_path):
    for image in (base_image(), agent_image()):
        assert recipe_for(job_with(tmp_path, f"image: {image}"), "eu-west-1").base == base_image()


@pytest.mark.parametrize("buildkit", ["0", "1"])
@pytest.mark.heavy
def test_requirements_are_baked_in_below_all_that_changes_often(tmp_path, monkeypatch, buildkit):
    monkeypatch.setenv("DOCKER_BUILDKIT", buildkit)
    package = f"parts{uuid.uuid4().hex}"
    (tmp_path / "my deps").mkdir()
    write_wheel(tmp_path / "my deps", package)
    (tmp_path / "my deps" / "train.txt").write_text(f"--no-index\n--find-links .\n{package}\n-e .\n")
    # A base of its own: builds of other tests leave equal steps, which the classic builder's cache then prefers.
    (tmp_path / "my deps" / "Dockerfile").write_text(f"FROM {base_image()}\nLABEL test={package}\n")
    docker("build", "--tag", package, str(tmp_path / "my deps"))
    recipe = AgentOnBase(package, tmp_path, "my deps/train.txt")
    first = build_image(recipe, Aws(), no_progress)
    check = f"import os, {package}; print({package}.ANSWER, os.path.exists('/opt/ml'))"
    assert docker("run", "--rm", "--entrypoint=python3", local_name(recipe), "-c", check) == "42 False\n"

    (tmp_path / "train.py").write_text("print('new code')")
    assert build_image(recipe, Aws(), no_progress).id == first.id

    changed = tmp_path / "agent.pyz"
    changed.write_bytes(build_agent())
    with zipfile.ZipFile(changed, "a") as agent:
        agent.writestr("orchestrator/node/new.py", "")
    monkeypatch.setattr(build, "build_agent", changed.read_bytes)
    second = build_image(recipe, Aws(), no_progress)
    assert layers(second)[:-1] == layers(first)[:-1] and layers(second)[-1] != layers(first)[-1]


@pytest.mark.heavy
def test_a_requirement_that_does_not_install(tmp_path):
    (tmp_path / "requirements.txt").write_text("--no-index\nabsent-package\n")
    with pytest.raises(OrchestratorError, match=r"(?s)requirements\.txt installs on it.*absent-package"):
        build_image(AgentOnBase(base_image(), tmp_path, "requirements.txt"), Aws(), no_progress)


@pytest.mark.heavy
def test_a_build_that_gives_an_arm_image(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    (tmp_path / "Dockerfile").write_text(f"FROM --platform=linux/arm64 {tiny_image('arm64')}\n")
    with pytest.raises(OrchestratorError, match="was built is for linux/arm64"):
        build_image(OwnDockerfile(tmp_path / "Dockerfile", tmp_path), Aws(), no_progress)
