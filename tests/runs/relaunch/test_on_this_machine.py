"""Real local runs that lose a node, reach their time limit, or are stopped."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from orchestrator import attach, list_runs, load_job, submit
from orchestrator.backends.machine.folder import RunFolder
from tests.support.command import COMMAND, leftovers, orchestrator_json, write_job
from tests.support.docker import base_image
from tests.support.hosts import wait_for
from tests.support.interruptions import TORCHLESS
from tests.support.webhook import TOKEN

pytestmark = pytest.mark.heavy

SCRIPT = """
    import os, pathlib, time
    saved, left = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "step.txt"), pathlib.Path("left-on-disk")
    print("the address is", os.environ.get("HOOK"))
    if saved.exists():
        print("going on from", saved.read_text(), "on a", "used" if left.exists() else "fresh", "disk")
        pathlib.Path(os.environ["SM_MODEL_DIR"], "model.txt").write_text(saved.read_text())
    else:
        left.touch()
        if os.environ["RANK"] == "0":
            time.sleep(2)
            pathlib.Path(os.environ["SM_MODEL_DIR"], "best.txt").write_text("early")
            saved.write_text("step 7")
        time.sleep(600)
"""


def has_uploaded(name):
    return RunFolder.find(name) and any(event.kind == "uploaded" for event in attach(name).events())


@pytest.mark.parametrize(("on", "sync"), [("local", "sagemaker"), ("compose", "agent"), ("local", "agent")])
@pytest.mark.thorough(brief=2)
@pytest.mark.timeout(600)
def test_a_detached_run_outlives_its_node_and_says_so(tmp_path, webhook, monkeypatch, on, sync):
    monkeypatch.setenv("HOOK", webhook.address)
    keys = {"notify": ["webhook:HOOK", "sns"], "secrets": {"HOOK": "ssm:/hook"}, "budget": 5, "relaunch": 1}
    keys |= {"env": TORCHLESS} if on == "local" else {"image": base_image()}
    job = write_job(tmp_path, SCRIPT, nodes=2, checkpoints={"sync": sync}, **keys)
    orchestrator_json("submit", job, "--on", on, "--name", "run", "-d")
    wait_for(lambda: has_uploaded("run"), 200)
    RunFolder.named("run").order("kill", host="algo-2")
    wait_for(lambda: len(webhook.posts) == 2, 200)

    run = attach("run")
    status = run.wait()
    assert [(job["state"], job["reason"]) for job in status.jobs] == [("failed", "node-lost"), ("completed", None)]
    assert [(one.outcome, one.checkpoint) for one in status.history] == [("failed", None), ("completed", "step.txt")]
    assert sum("going on from step 7 on a fresh disk" in line.text for line in run.logs()) == 2
    assert [(post["state"], bool(post["verdict"])) for post in webhook.posts] == [
        ("running", True),
        ("completed", False),
    ]
    assert [listed.name for listed in list_runs(on)] == ["run"]
    assert "earlier/job1/model" in run.download(tmp_path / "out")[0]
    assert (tmp_path / "out/model/model.txt").read_text() == "step 7"
    assert (tmp_path / "out/earlier/job1/model/best.txt").read_text() == "early"
    files = [path for path in Path(os.environ["ORCHESTRATOR_HOME"]).rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()] and not leftovers()


def test_max_runtime_ends_the_run_after_times_jobs_without_a_checkpoint(tmp_path):
    keys = {"max_runtime": "2s", "relaunch": {"times": 1, "when": ["max_runtime"]}}
    job = write_job(tmp_path, "import time; time.sleep(600)", env=TORCHLESS, **keys)
    status = orchestrator_json("submit", job, "--on", "local", exits=103)
    assert [job["reason"] for job in status["jobs"]] == ["max_runtime"] * 2
    assert status["stop_reason"] == "max_runtime" and not leftovers()


def test_a_later_job_ends_with_the_client_that_submitted_the_run(tmp_path):
    job = write_job(tmp_path, "import time; print('training'); time.sleep(600)", env=TORCHLESS, relaunch=3)
    with subprocess.Popen(
        [*COMMAND, "submit", job, "--on", "local", "--name", "run"], stdout=subprocess.PIPE
    ) as client:
        next(line for line in client.stdout if b"[rank 0] training" in line)
        RunFolder.named("run").order("kill", host="algo-1")
        next(line for line in client.stdout if b"[rank 0] training" in line)
        client.kill()
    wait_for(lambda: not leftovers())
    assert [job["reason"] for job in attach("run").status().jobs] == ["node-lost", "user"]


def test_a_script_that_fails_is_not_relaunched(tmp_path):
    run = submit(load_job(write_job(tmp_path, "raise KeyError(1)", env=TORCHLESS, relaunch=3)), on="local")
    status = run.wait()
    assert (status.state, status.verdict.cause, len(status.jobs)) == ("failed", "user-exception", 1)


def test_status_answers_while_the_nodes_of_a_killed_supervisor_are_still_saving(tmp_path):
    script = "import signal, time; signal.signal(15, signal.SIG_IGN); print('training'); time.sleep(600)"
    run = submit(load_job(write_job(tmp_path, script, env=TORCHLESS, relaunch=3)), on="local")
    wait_for(lambda: any("[rank 0] training" in line.text for line in run.logs()))
    (supervisor,) = (
        one for one in psutil.Process().children() if run.name in str(one.cmdline()) and "machine" in one.cmdline()[2]
    )
    (agent,) = supervisor.children()
    supervisor.send_signal(signal.SIGKILL)
    assert (run.wait().state, len(run.status().jobs), agent.is_running()) == ("failed", 1, True)
    run.stop()
    wait_for(lambda: not leftovers())
