"""The verbs on real local runs. What every backend must do is in tests/backends/test_conformance.py."""

import json
import signal
import subprocess
from contextlib import suppress

import pytest

import orchestrator as api
from orchestrator.backends.machine.folder import RunFolder
from tests.support.command import COMMAND, SUMS_RANKS, leftovers, orchestrator, orchestrator_json, write_job
from tests.support.hosts import wait_for

pytestmark = pytest.mark.heavy

SAVES_ON_SIGTERM = """
    import os, pathlib, signal, sys, time
    checkpoint = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "last.txt")
    if checkpoint.exists():
        pathlib.Path(os.environ["SM_MODEL_DIR"], "model.txt").write_text(f"{checkpoint.read_text()} {sys.argv[1:]}")
        checkpoint.write_text("finished")
        sys.exit()
    def save(*_):
        checkpoint.write_text("half")
        print("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    print("ready")
    time.sleep(600)
"""

ADDS_A_STEP = """
    import os, pathlib, time
    last = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "last")
    steps = int((last / "steps").read_text()) + 1 if last.exists() else 1
    folder = last.with_name(f"step-{steps}")
    folder.mkdir()
    (folder / "steps").write_text(str(steps))
    last.unlink(missing_ok=True)
    last.symlink_to(folder.name)
    time.sleep(600 * ("WAITS" in os.environ))
"""


@pytest.fixture
def client(tmp_path):
    """Starts the command line, whose stderr `read_stderr()` gives."""
    started, file = [], tmp_path / "stderr"

    def start(*arguments):
        with file.open("w") as stderr:
            process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=stderr)
        process.read_stderr = file.read_text
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_two_runs_at_once_one_from_python_and_one_piped(tmp_path):
    job = write_job(tmp_path, SUMS_RANKS, nodes=2, train="train.py ${hp.by}", hyperparameters={"by": "shell"})
    run = api.submit(api.load_job(job, {"hyperparameters.by": "python"}), on="local")
    shown = orchestrator("submit", job, "--on", "local", "--name", "piped").stdout
    assert run.wait().state == "completed"
    assert not leftovers()

    assert "\x1b" not in shown and "@orchestrator" not in shown
    expected = [
        "==> Training",
        "algo-1 | [rank 0] world_size=2 total=3 shell",
        "piped completed",
        "orchestrator download piped DIR",
    ]
    assert [shown.index(text) for text in expected] == sorted(shown.index(text) for text in expected)
    assert [line.text for line in api.attach(run.name).logs(rank=1, tail=1)] == ["[rank 1] world_size=2 total=3 python"]
    assert run.download(tmp_path) == [] and (tmp_path / "model" / "total").read_text() == "3"

    assert [line["node"] for line in orchestrator_json("logs", "piped", "--rank", 1, "--tail", 1)] == ["algo-2"]
    assert "algo-1 to algo-2" in orchestrator("logs", "piped", "--node", "algo-3", exits=2).stderr
    assert "already completed" in orchestrator("stop", "piped").stdout
    assert "nothing to resume" in orchestrator("resume", "piped", exits=2).stderr


def test_ctrl_c_lets_the_script_save_and_resume_goes_on_with_the_same_code(tmp_path, client):
    job = write_job(tmp_path, SAVES_ON_SIGTERM, train="train.py ${hyperparameters}", hyperparameters={"lr": "0.10"})
    process = client("submit", job, "--on", "local", "--name", "first", "--json")
    wait_for(lambda: "] ready" in process.read_stderr())
    assert "still running" in orchestrator("resume", "first", exits=2).stderr
    process.send_signal(signal.SIGINT)
    assert json.load(process.stdout)["state"] == "stopped"
    assert process.wait() == 130 and not leftovers()
    assert (process.read_stderr().count("] ready"), process.read_stderr().count("] saved")) == (1, 1)
    assert "orchestrator resume first" in process.read_stderr()
    orchestrator("logs", "first", "-f", exits=103)

    (tmp_path / "source" / "train.py").write_text("raise SystemExit('edited since')")
    second = orchestrator_json("resume", "first", "--set", "hyperparameters.lr=1e-5")
    orchestrator("download", second["name"], tmp_path / "out")
    assert (tmp_path / "out" / "model" / "model.txt").read_text() == "half ['--lr', '1e-5']"
    assert second["history"][0]["resumed_from"] == "."
    assert (RunFolder.named("first").checkpoints / "last.txt").read_text() == "half"


def test_a_second_ctrl_c_ends_a_script_that_will_not_stop(tmp_path, client):
    script = "import signal, time; signal.signal(15, lambda *_: print('no')); print('ready'); time.sleep(600)"
    process = client("submit", write_job(tmp_path, script), "--on", "local", "--name", "stubborn", "--json")
    for awaited in ("] ready", "] no\n"):
        wait_for(lambda: awaited in process.read_stderr())  # noqa: B023
        process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and not leftovers()
    assert "left no checkpoint" in orchestrator("resume", "stubborn", exits=2).stderr


@pytest.mark.parametrize(("sync", "other"), [("sagemaker", "agent"), ("agent", "sagemaker")])
def test_a_running_and_then_a_completed_run_are_trained_on_under_the_other_sync(tmp_path, sync, other):
    job = write_job(tmp_path, ADDS_A_STEP, checkpoints={"sync": sync}, finalize="true")
    first = api.submit(api.load_job(job, {"env.WAITS": "1"}), on="local")

    def is_downloaded():
        with suppress(api.OrchestratorError):
            first.download(tmp_path / "out", checkpoint=True)
        return (tmp_path / "out/checkpoint/last").is_symlink()

    try:
        wait_for(is_downloaded)
        second = api.submit(api.load_job(job, {"checkpoints.sync": other}), on="local", from_run=first)
    finally:
        first.stop()
        first.wait()
    assert (tmp_path / "out/checkpoint/last/steps").read_text() == "1"
    assert second.wait().state == "completed"

    third = orchestrator_json("submit", job, "--on", "local", "--from", second.name)
    orchestrator("download", third["name"], tmp_path / "out", "--checkpoint")
    assert (tmp_path / "out/checkpoint/last/steps").read_text() == "3"
    assert (third["history"][0]["checkpoint"], third["history"][0]["loaded"]) == ("step-2", True)
    assert (third["checkpoint"]["name"], third["checkpoint"]["uploaded"]) == ("step-3", True)
