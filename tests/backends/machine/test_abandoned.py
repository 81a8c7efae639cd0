import os
import signal

import pytest

from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.progress import no_progress
from orchestrator.runs.launch import Launch
from tests.support.command import leftovers
from tests.support.hosts import wait_for
from tests.support.scripted import said, scripted_run, wait_until_said
from tests.support.stored_runs import files_in

SAVES_SLOWLY_ON_SIGTERM = """
    def save(*_):
        time.sleep(1)
        if host == "algo-1":
            (root / "checkpoints/last.pt").write_text("step 2")
            (root / "model/model.pt").write_text("whole")
        (root / "checkpoints" / host).write_text("shard")
        os._exit(143)
    signal.signal(signal.SIGTERM, save)
    (root / "checkpoints/last.pt").write_text("step 1")
    print(os.getppid())
    print("ready")
    time.sleep(600)
"""


@pytest.fixture
def run(tmp_path):
    started = scripted_run(tmp_path, SAVES_SLOWLY_ON_SIGTERM)
    wait_until_said(started, "ready")
    wait_for(lambda: started.describe().state == "running")
    os.kill(int(said(started)[0]), signal.SIGKILL)
    assert started.wait(60).state == "failed"
    yield started
    started.stop()
    wait_for(lambda: not leftovers(), 60)


def test_download_waits_for_the_nodes_and_finds_their_model(run, tmp_path):
    for folder in (tmp_path / "first", tmp_path / "second"):
        assert run.download(folder) == []
        assert files_in(folder) == {"model/model.pt": b"whole"}
    assert "supervisor" in run.status().verdict.summary


def test_resume_takes_the_save_that_was_never_synced(run):
    Launch.resuming(run.jobs, (), name="again").stage(no_progress)
    assert files_in(RunFolder.named("again").checkpoints) == {
        "last.pt": b"step 2",
        "algo-1": b"shard",
        "algo-2": b"shard",
    }
