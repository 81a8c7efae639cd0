import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import OrchestratorError, UsageError, attach, list_runs
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.progress import no_progress
from orchestrator.runs.run import Run
from tests.support.command import leftovers
from tests.support.hosts import wait_for
from tests.support.scripted import said, scripted_launch, scripted_run, wait_until_said

WAITS = "print('ready'); time.sleep(600)"
LEAVES_A_DAEMON = "subprocess.Popen(['sh', '-c', 'sleep 600 &'], start_new_session=True).wait()\n"


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    wait_for(lambda: not leftovers(), 60)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("own", "env", "expected"), [("", {}, "1"), ("7", {}, "7"), ("7", {"OMP_NUM_THREADS": 5}, "5")]
)
def test_ranks_share_the_cores_unless_told_otherwise(tmp_path, monkeypatch, own, env, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", own)
    run = scripted_run(tmp_path, "print(os.environ['OMP_NUM_THREADS'])", nodes=1, procs_per_node=9999, env=env)
    run.wait()
    assert said(run) == [expected]


def test_each_node_gets_a_private_tree_made_from_the_request(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(12):
        (tmp_path / "data" / f"part {number:02}").write_text("original")
    agent = """
        data = root / "input/data"
        seen = {"config": config, "argv": sys.argv[1:], "whole": (data / "whole/part 00").read_text()}
        (data / "whole/part 00").write_text("changed by " + host)
        pathlib.Path(os.environ["TMPDIR"], host).touch()
        seen["temporary"] = os.listdir(os.environ["TMPDIR"])
        seen["shard"] = sorted(path.name for path in (data / "split").iterdir())
        seen["hyperparameters"] = json.loads((root / "input/config/hyperparameters.json").read_text())
        seen["env"] = {name: os.environ[name] for name in ("MODE", "TRAINING_JOB_NAME", "TMPDIR", "ORCHESTRATOR_PEERS")}
        print(json.dumps(seen))
    """
    inputs = {"whole": "data", "split": {"from": "data", "sharded": True}}
    run = scripted_run(tmp_path, agent, nodes=11, inputs=inputs, hyperparameters={"v": "1.10"}, env={"MODE": "$a b"})
    assert run.wait().state == "completed"

    seen = {line.node: json.loads(line.text) for line in run.logs()}
    assert len(seen) == 11
    assert sorted(name for node in seen.values() for name in node["shard"]) == sorted(files_in(tmp_path / "data"))
    assert set(files_in(tmp_path / "data").values()) == {node["whole"] for node in seen.values()} == {"original"}
    second = seen["algo-2"]
    assert second["config"]["hosts"][:3] == ["algo-1", "algo-10", "algo-11"]
    assert (second["argv"], second["hyperparameters"]) == (["train"], {"v": "1.10"})
    assert (second["env"]["MODE"], second["env"]["TRAINING_JOB_NAME"]) == ("$a b", run.name)
    assert len(set(json.loads(second["env"]["ORCHESTRATOR_PEERS"]).values())) == 11
    assert all(node["temporary"] == [name] for name, node in seen.items())
    assert not Path(second["env"]["TMPDIR"]).exists()
    assert not RunFolder.named(run.name).scratch.exists()


def test_results_are_merged_and_nothing_that_clashes_is_lost(tmp_path):
    agent = f"""
        {LEAVES_A_DAEMON}
        (root / "model/shards").mkdir()
        for name in ("model/config.json", f"model/shards/{{host}}", "output/data/log", "checkpoints/" + host):
            (root / name).write_text(host)
        (root / "model/shards").chmod(0o555)
        if host == "algo-1":
            (root / "model/latest").symlink_to("config.json")
            (root / "model/outside").symlink_to(root / "checkpoints" / host)
    """
    run = scripted_run(tmp_path, agent)
    status = run.wait()
    notes = run.download(tmp_path / "out")
    assert files_in(tmp_path / "out") == {
        "model/config.json": "algo-1",
        "model/latest": "algo-1",
        "model/shards/algo-1": "algo-1",
        "model/shards/algo-2": "algo-2",
        "output/algo-1/log": "algo-1",
        "output/algo-2/log": "algo-2",
        "output/algo-2/model/config.json": "algo-2",
    }
    assert status.state == "completed" and "config.json" in status.notes[0]
    assert len(notes) == 1 and "model/outside" in notes[0]


@pytest.mark.parametrize("sync", ["sagemaker", "agent", "off"])
def test_checkpoints_are_synced_and_downloaded_only_if_the_request_says_so(tmp_path, sync):
    agent = """
        synced = (root / "input/config/checkpointconfig.json").exists()
        print(json.dumps([synced, os.listdir(root / "checkpoints"), os.environ.get("ORCHESTRATOR_CHECKPOINT_STORE")]))
        (root / "checkpoints/new").touch()
        while synced and not (root / "checkpoints/new.sagemaker-uploaded").exists():
            time.sleep(0.05)
    """
    launch = scripted_launch(tmp_path, agent, "run", nodes=1, checkpoints={"sync": sync})
    launch.stage(no_progress)
    store = RunFolder.named("run").checkpoints
    store.mkdir(parents=True)
    (store / "old").touch()
    run = Run.of(launch.start(detach=False))
    assert run.wait().state == "completed"
    expected = {"sagemaker": [True, ["old"], None], "agent": [False, [], str(store)], "off": [False, [], None]}
    assert json.loads(said(run)[-1]) == expected[sync]
    assert sorted(os.listdir(store)) == (["new", "old"] if sync == "sagemaker" else ["old"])


def test_without_events_the_verdict_comes_from_the_failure_file(tmp_path):
    agent = """
        (root / "output/failure").write_text("[cuda-oom] rank 3 on algo-2 ran out Fix: Use less.")
        sys.exit(1)
    """
    run = scripted_run(tmp_path, agent)
    status = run.wait()
    assert (status.state, status.exit_code) == ("failed", 100)
    assert (status.verdict.cause, status.verdict.ranks, status.verdict.advice) == ("cuda-oom", [3], "Use less.")
    assert "no model" in run.download(tmp_path / "out")[0]


def test_an_agent_that_is_killed_is_named_and_its_children_end(tmp_path):
    run = scripted_run(tmp_path, LEAVES_A_DAEMON + "if host == 'algo-2': os.kill(os.getpid(), signal.SIGKILL)")
    verdict = run.wait().verdict
    assert (verdict.cause, verdict.nodes) == ("node-lost", ["algo-2"])


def test_a_stop_lets_nodes_save_and_only_then_are_results_there(tmp_path):
    agent = f"""
        def save(*_):
            time.sleep(1)
            (root / "model" / host).write_text("saved")
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        {WAITS}
    """
    run = scripted_run(tmp_path, agent)
    wait_until_said(run, "ready")
    with pytest.raises(OrchestratorError, match="still"):
        run.download(tmp_path / "out")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    run.stop()
    status = run.wait()
    run.stop()
    assert (status.state, status.stop_reason, status.verdict, status.exit_code) == ("stopped", "user", None, 103)
    run.download(tmp_path / "out")
    assert files_in(tmp_path / "out") == {"model/algo-1": "saved", "model/algo-2": "saved"}


def test_nodes_that_outlast_the_grace_are_killed(tmp_path):
    run = scripted_run(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN);" + WAITS)
    wait_until_said(run, "ready")
    run.backend.stop(run.name, grace=0.5)
    assert run.wait(60).state == "stopped"


def test_max_runtime_is_not_a_success(tmp_path):
    status = scripted_run(tmp_path, WAITS, max_runtime="1s").wait(60)
    assert (status.state, status.stop_reason) == ("stopped", "max_runtime")


def test_a_spot_interruption_leaves_only_synced_checkpoints(tmp_path):
    agent = f"""
        if (root / "checkpoints/algo-1").exists():
            print(sorted(os.listdir(root / "checkpoints")), os.listdir(root / "model"))
            sys.exit()
        for name in ("model/draft", "checkpoints/" + host, "checkpoints/half.sagemaker-ignore"):
            (root / name).touch()
        {WAITS}
    """
    run = scripted_run(tmp_path, agent)
    wait_for(lambda: len(run.backend.checkpoints(run.name)) == 2)
    RunFolder.named(run.name).order("interrupt")
    status = run.wait()
    assert (status.state, status.attempts) == ("completed", 2)
    assert said(run, "algo-1")[-1] == said(run, "algo-2")[-1] == "['algo-1', 'algo-2'] []"


def test_a_frozen_node_goes_on_when_it_thaws(tmp_path):
    agent = "print(os.getpid(), subprocess.Popen(['sleep', '600']).pid);" + WAITS
    run = scripted_run(tmp_path, agent)
    wait_until_said(run, "ready")
    folder = RunFolder.named(run.name)

    def frozen():
        return {str(process.pid) for process in leftovers() if process.info["status"] == "stopped"}

    folder.order("freeze", host="algo-2")
    wait_for(lambda: len(frozen()) >= 2)
    assert frozen() == set(said(run, "algo-2")[0].split())
    folder.order("thaw", host="algo-2")
    wait_for(lambda: not frozen())
    assert run.describe().state == "running"
    run.stop()


def test_a_failed_run_does_not_wait_for_a_node_that_someone_froze(tmp_path):
    run = scripted_run(tmp_path, "sys.exit(1) if host == 'algo-1' else os.kill(os.getpid(), signal.SIGSTOP)")
    assert run.wait().state == "failed"
    assert "Stopping" not in [phase.name for phase in run.describe().phases]


@pytest.mark.parametrize("detach", [False, True])
def test_a_run_ends_with_its_killed_client_unless_detached(tmp_path, detach):
    client = f"""
import pathlib, time
from orchestrator.runs.run import Run
from tests.support.scripted import scripted_run
scripted_run(pathlib.Path({str(tmp_path)!r}), {LEAVES_A_DAEMON + WAITS!r}, "orphan", detach={detach})
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", client], cwd=Path(__file__).parents[3]) as process:
        try:
            wait_for(lambda: RunFolder.find("orphan"))
            run = attach("orphan")
            wait_until_said(run, "ready")
        finally:
            process.kill()
    if detach:
        with pytest.raises(TimeoutError):
            run.wait(1)
        run.stop()
    assert run.wait(60).state == "stopped"


def test_a_killed_supervisor_shows_as_a_failure_and_stop_clears_up(tmp_path):
    run = scripted_run(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN); print(os.getppid());" + WAITS)
    wait_until_said(run, "ready")
    (supervisor,) = [process for process in leftovers() if process.pid == int(said(run)[0])]
    supervisor.send_signal(signal.SIGKILL)
    status = run.wait(60)
    assert status.state == "failed" and "supervisor" in status.verdict.summary
    run.stop()


def test_an_input_that_vanishes_fails_the_run_with_its_name(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "gone.csv").write_text("1")
    launch = scripted_launch(tmp_path, "", inputs={"train": "data"})
    launch.stage(no_progress)
    (tmp_path / "data" / "gone.csv").unlink()
    status = Run.of(launch.start(detach=False)).wait()
    assert status.state == "failed" and "gone.csv" in status.verdict.summary


def test_a_name_is_taken_once_even_by_two_at_a_time(tmp_path):
    first, second = (scripted_launch(tmp_path, "", "twice") for _ in range(2))
    first.stage(no_progress)
    run = Run.of(first.start(detach=False))
    with pytest.raises(UsageError, match="already exists"):
        second.start(detach=False)
    assert run.wait().state == "completed"
    with pytest.raises(UsageError, match="already exists"):
        second.start(detach=False)
    assert not RunFolder.named("twice").scratch.exists()


def test_a_record_from_another_release_or_a_damaged_one_hides_no_other_run(tmp_path):
    runs = [scripted_run(tmp_path, "", name, nodes=1) for name in ("extended", "later", "truncated")]
    for run in runs:
        run.wait()
    extended, later, truncated = (RunFolder.named(run.name).path / "run.json" for run in runs)
    extended.write_text(json.dumps({**json.loads(extended.read_text()), "new": 1}))
    later.write_text(json.dumps({**json.loads(later.read_text()), "version": 99}))
    truncated.write_text(truncated.read_text()[:40])
    assert [run.name for run in list_runs("local")] == ["extended"]
    for name, message in (("later", "upgrade"), ("truncated", "damaged")):
        with pytest.raises(OrchestratorError, match=message):
            attach(name)


def test_a_missing_torch_is_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OrchestratorError, match="pip install torch"):
        scripted_run(tmp_path, "")


def test_what_needs_aws_is_refused_all_at_once(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    launch = scripted_launch(tmp_path, "", inputs={"train": "s3://acme/v3/"}, secrets={"HF_TOKEN": "ssm:/hf"})
    with pytest.raises(UsageError, match=r"s3://acme/v3/.*--set inputs.train=FOLDER\n.*export HF_TOKEN"):
        launch.review()
    assert not RunFolder.all()
