"""The real image from end to end: built, rehearsed, pushed, pulled and run."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
import zipfile

import pytest

from orchestrator.contract.layout import Layout
from orchestrator.images.docker import docker, local_image
from tests.support.docker import CHECKOUT, agent_image, base_image, leftovers
from tests.support.hosts import wait_for
from tests.support.wheels import write_locked_project

pytestmark = pytest.mark.heavy

ORPHANS = """
import os, signal, subprocess, sys, time
def save(*_):
    open("/opt/ml/model/saved", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
orphan = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
os.kill(orphan, signal.SIGKILL)
open("/opt/ml/ready", "w").close()
time.sleep(600)
"""


@pytest.fixture
def from_wheel(tmp_path):
    """Runs the command line from a built wheel, away from the checkout."""
    base_image()
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def orchestrator(*arguments):
        command = [sys.executable, "-m", "orchestrator", *arguments]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return orchestrator


@pytest.fixture
def tree(tmp_path):
    layout = Layout(tmp_path / "ml")
    layout.config.mkdir(parents=True)
    resources = {"current_host": "algo-1", "hosts": ["algo-1"], "network_interface_name": "eth0"}
    (layout.config / "resourceconfig.json").write_text(json.dumps(resources))
    return layout


def assert_trained_together(log, world_size):
    reports = re.findall(r"world_size=(\d+) weights=(.*)", log)
    assert reports == [(str(world_size), reports[0][1])] * world_size


@pytest.mark.timeout(900)
@pytest.mark.xdist_group("registry")
def test_the_image_that_was_rehearsed_is_pushed_and_runs_when_pulled(ecr, from_wheel, tmp_path):
    job = [str(CHECKOUT / "jobs" / "hello.yaml"), "--set", f"image.base={base_image()}"]
    job += ["--set", "source=code", "--set", "requirements=uv.lock", "--set", "prepare=python check.py"]
    shutil.copytree(CHECKOUT / "jobs" / "hello", tmp_path / "code")
    write_locked_project(tmp_path / "code")
    (tmp_path / "code/check.py").write_text("import acme; assert acme.tiny.VERSION == '1.0'")
    first, second = (f"image-{uuid.uuid4().hex[:8]}" for _ in range(2))

    assert_trained_together(from_wheel("submit", *job, "--on", "compose", "--set", "nodes=3", "--name", first), 3)
    from_wheel("download", first, "results")
    assert os.listdir(tmp_path / "results" / "model") == ["model.pt"]
    assert leftovers(first) == []
    request = json.loads(from_wheel("submit", *job, "--on", "compose", "--dry-run"))
    rehearsed = local_image(request["AlgorithmSpecification"]["TrainingImage"]).id

    assert docker("run", "--rm", "--entrypoint=python3", rehearsed, "-c", "import tiny; print(tiny.VERSION)") == "1.0\n"

    pushed = json.loads(from_wheel("push", *job, "--json"))
    assert pushed["warnings"] == []
    docker("rmi", f"{pushed['uri'].partition('@')[0]}:{pushed['tag']}")
    assert local_image(pushed["uri"]) is None

    by_digest = [job[0], "--set", f"image={pushed['uri']}", "--set", "nodes=1", "--name", second]
    assert_trained_together(from_wheel("submit", *by_digest, "--on", "compose"), 1)
    assert local_image(pushed["uri"]).id == rehearsed


def test_plain_compose_up_trains_on_two_nodes(tmp_path):
    project = f"example-{uuid.uuid4().hex[:8]}"
    compose = ["compose", "--project-name", project, "--project-directory", str(CHECKOUT / "container")]
    # The classic builder: Compose refuses a buildx that does not know its own version, such as conda-forge's.
    environment = os.environ | {"BASE_IMAGE": base_image(), "DOCKER_BUILDKIT": "0"}
    try:
        assert_trained_together(docker(*compose, "up", environment=environment), 2)
        assert docker(*compose, "ps", "--all", "--format={{.ExitCode}}").split() == ["0", "0"]
        docker(*compose, "cp", "algo-1:/opt/ml/model", str(tmp_path))
    finally:
        docker(*compose, "down", "--rmi=local", "--timeout=0")
    assert os.listdir(tmp_path / "model") == ["model.pt"]


def test_as_pid_1_the_agent_reaps_orphans_and_obeys_docker_stop(tree):
    (tree.root / "train.py").write_text(ORPHANS)
    options = ["--detach", f"--volume={tree.root}:/opt/ml", "--workdir=/opt/ml"]
    container = docker("run", *options, agent_image(), "--", "train.py").strip()
    try:
        wait_for((tree.root / "ready").exists)
        assert "orchestrator-node" in docker("exec", container, "cat", "/proc/1/cmdline")
        wait_for(lambda: "sleep" not in docker("exec", container, "sh", "-c", "cat /proc/[0-9]*/comm; true"))
        docker("stop", "-t", "120", container)
        assert docker("wait", container) == "143\n"
    finally:
        docker("rm", "--force", container)
    assert (tree.model / "saved").exists()


def test_the_image_answers_to_train_and_gives_way_to_a_staged_agent(tree):
    tree.staged_agent.parent.mkdir(parents=True)
    with zipfile.ZipFile(tree.staged_agent, "w") as staged:
        staged.writestr("__main__.py", "import os, sys; print('staged', os.getpid(), *sys.argv[1:])")
    assert docker("run", "--rm", f"--volume={tree.root}:/opt/ml", agent_image(), "train") == "staged 1 train\n"
