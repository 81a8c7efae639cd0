import json
import os
import subprocess
import sys

import pytest

from orchestrator.backends.local import mounts
from orchestrator.backends.local.paths import NAMESPACES_VARIABLE
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.progress import no_progress
from orchestrator.runs.run import Run
from tests.support.hosts import wait_for
from tests.support.scripted import said, scripted_launch, scripted_run

# As in Lightning, algo-1 tells the others where its best checkpoint is. The test's folder carries the message.
BROADCASTS_A_PATH = """
    message = pathlib.Path(os.environ["MESSAGE"])
    if host == "algo-1":
        (root / "checkpoints/best").write_text("weights")
        message.symlink_to(root / "checkpoints/best")
    while not message.is_symlink():
        time.sleep(0.02)
    best = message.readlink()
    seen = {"best": str(best), "read": best.exists() and best.read_text(), "opt": sorted(os.listdir("/opt"))}
    trees = pathlib.Path(os.environ["ORCHESTRATOR_HOME"]).glob("runs/*/scratch/algo-*")
    print(json.dumps({**seen, "in_sight": sorted(tree.name for tree in trees if os.listdir(tree))}))
"""


@pytest.fixture
def namespaces():
    try:
        subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"this needs user namespaces: {error}")


@pytest.mark.heavy
def test_every_node_has_sagemakers_paths_and_sees_no_other_nodes_files(tmp_path, namespaces):
    machines_own = os.listdir("/opt")
    run = scripted_run(tmp_path, BROADCASTS_A_PATH, env={"MESSAGE": str(tmp_path / "message")})
    assert (run.wait().state, run.status().notes) == ("completed", [])
    same = {"best": "/opt/ml/checkpoints/best", "opt": sorted({"ml", *machines_own})}
    assert {line.node: json.loads(line.text) for line in run.logs()} == {
        "algo-1": {**same, "read": "weights", "in_sight": ["algo-1"]},
        "algo-2": {**same, "read": False, "in_sight": ["algo-2"]},
    }
    assert os.listdir("/opt") == machines_own


@pytest.mark.heavy
def test_an_ordinary_user_gets_a_namespace_and_stays_that_user(tmp_path, namespaces):
    root, temporary = tmp_path / "scratch/algo-1", tmp_path / "tmp/algo-1"
    for folder in (root, temporary):
        folder.mkdir(parents=True)
    ordinary = ["unshare", "--map-user=1234", "--map-group=1234"]
    command = [*ordinary, sys.executable, mounts.__file__, root, temporary, "sh", "-c", "id -u > /opt/ml/user"]
    subprocess.run(command, check=True)
    assert (root / "user").read_text() == "1234\n"


@pytest.mark.heavy
def test_a_machine_that_refuses_namespaces_still_runs_the_job(tmp_path, namespaces):
    client = f"""
import pathlib
from orchestrator.runs.run import Run
from tests.support.scripted import scripted_run
for kind in ("user", "mnt"):  # these limits hold only within the test's own user namespace
    pathlib.Path(f"/proc/sys/user/max_{{kind}}_namespaces").write_text("0")
run = scripted_run(pathlib.Path({str(tmp_path)!r}), {BROADCASTS_A_PATH!r}, env={{"MESSAGE": {str(tmp_path / "m")!r}}})
print(run.wait().state, *run.status().notes)
"""
    command = ["unshare", "--map-root-user", sys.executable, "-c", client]
    shown = subprocess.check_output(command, cwd=mounts.__file__.rpartition("/orchestrator/")[0], text=True)
    assert shown.startswith("completed algo-2 opened") and "unshare: " in shown


def test_without_namespaces_a_node_that_opens_anothers_file_is_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv(NAMESPACES_VARIABLE, "off")
    (tmp_path / "sitecustomize.py").write_text("print('the user has one too')")
    env = {"MESSAGE": str(tmp_path / "message"), "PYTHONPATH": str(tmp_path)}
    run = scripted_run(tmp_path, BROADCASTS_A_PATH + "    time.sleep(600)", env=env)
    wait_for(lambda: any("algo-2 opened algo-1/checkpoints/best" in line for line in said(run)))
    run.stop()
    (note,) = run.wait().notes
    assert note.startswith("algo-2 opened") and "the user has one too" in said(run, "algo-2")


@pytest.mark.parametrize("resumed", [False, True])
def test_without_namespaces_only_a_resumed_run_is_told_that_its_paths_changed(tmp_path, monkeypatch, resumed):
    monkeypatch.setenv(NAMESPACES_VARIABLE, "off")
    launch = scripted_launch(tmp_path, "", "run")
    launch.stage(no_progress)
    if resumed:
        RunFolder.named("run").checkpoints.mkdir(parents=True)
        (RunFolder.named("run").checkpoints / "last.ckpt").touch()
    notes = Run.of(launch.start(detach=False)).wait().notes
    assert ["absolute paths" in note for note in notes] == [True] * resumed
