"""How a job ends on real hosts: models, outputs, crashes on the way out, and stops."""

import signal
import sys
import textwrap
import zipfile

from tests.support.hosts import wait_for
from tests.support.nodes import files_in

EVERY_RANK_SAVES = """
    import os
    from pathlib import Path
    rank = os.environ["RANK"]
    model, output = Path(os.environ["SM_MODEL_DIR"]), Path(os.environ["SM_OUTPUT_DATA_DIR"])
    assert {path.name for path in output.iterdir()} <= {"notes.txt"}
    (model / "model.pt").write_text(os.environ["SM_CURRENT_HOST"])
    (model / "shards").mkdir(exist_ok=True)
    (model / "shards" / rank).write_text(rank)
    (output / "notes.txt").write_text(rank)
    Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "best [1].onnx").write_text(rank)
"""


def test_only_the_leader_publishes_and_nothing_of_the_others_is_lost(cluster):
    job = cluster()
    job.start(job.script(EVERY_RANK_SAVES), procs_per_node=2, artifacts=["${checkpoint_dir}/*.onnx"]).completes()
    leader, worker = (host.root for host in job.hosts)
    assert files_in(leader / "model") == ["best [1].onnx", "model.pt", "shards/0", "shards/1"]
    assert list((worker / "model").iterdir()) == []
    assert files_in(leader / "output/data") == ["algo-1/events.jsonl", "algo-1/notes.txt"]
    assert files_in(worker / "output/data") == ["algo-2/model/shards/2", "algo-2/model/shards/3", "algo-2/notes.txt"]
    warning = job.events("warning")[-1].data["verdict"]
    assert (warning["cause"], warning["nodes"]) == ("model-incomplete", ["algo-2"])
    assert "model_from: all" in warning["summary"]
    assert (leader / "output/data/algo-1/events.jsonl").read_text().splitlines() == [
        line for line in job.leader.log.splitlines() if line.startswith("@")
    ]


def test_with_model_from_all_the_leader_wins_a_clash_and_a_missing_artifact_fails(cluster):
    job = cluster()
    verdict = job.start(job.script(EVERY_RANK_SAVES), model_from="all", artifacts=["gone.onnx"]).fails()
    assert verdict.cause == "artifact-missing"
    assert "gone.onnx" in verdict.summary
    assert [files_in(host.root / "model") for host in job.hosts] == [["model.pt", "shards/0"], ["shards/1"]]


def test_a_rank_that_aborts_at_exit_while_rank_0_still_saves_does_not_fail_the_job(cluster):
    job = cluster()
    script = """
        import atexit, os, threading, time
        rank = int(os.environ["RANK"])
        if rank:
            atexit.register(os.abort)
            raise SystemExit(0) if rank == 1 else SystemExit
        def save():
            time.sleep(4)
            open(os.environ["SM_MODEL_DIR"] + "/model.pt", "w").write("whole")
        threading.Thread(target=save).start()
    """
    job.script(f"#!{sys.executable}{textwrap.dedent(script)}", "console-script")
    (job.code / "console-script").chmod(0o755)
    job.start("./console-script", procs_per_node=2, finalize=["cp", "${model_dir}/model.pt", "${model_dir}/x.onnx"])
    job.completes()
    assert (job.leader.root / "model/x.onnx").read_text() == "whole"
    warning = job.events("warning")[0].data["verdict"]
    assert (warning["cause"], warning["ranks"]) == ("teardown-crash", [1, 2, 3])
    assert "SIGABRT" in warning["summary"]


def test_a_crash_on_the_way_out_that_leaves_no_model_fails_the_job(cluster):
    job = cluster(1)
    verdict = job.start(job.script("import atexit, os\natexit.register(os.abort)")).fails()
    assert (verdict.cause, verdict.ranks) == ("teardown-crash", [0])
    assert verdict.summary.endswith("there is no model")


def test_a_stop_during_a_save_publishes_the_last_complete_copy_and_names_what_has_none(cluster):
    job = cluster(1)
    script = """
        import os, time, zipfile
        from pathlib import Path
        folder = os.environ["ORCHESTRATOR_CHECKPOINT_DIR"]
        # Backups are made in turn, so the second one shows that the first is done.
        for count, name in enumerate(["best.pt", "other.pt"], 1):
            with zipfile.ZipFile(f"{folder}/{name}", "w") as file:
                file.writestr("data.pkl", name)
            while len({path.name for top in ("/opt/ml", "/dev/shm") for path in Path(top).rglob("*.kept")}) < count:
                time.sleep(0.05)
        os.truncate(f"{folder}/best.pt", 20)
        open(os.environ["SM_MODEL_DIR"] + "/model.pt", "w").close()
        print("saving")
        time.sleep(3600)
    """
    job.start(job.script(script), artifacts=["${checkpoint_dir}"]).wait_for_text("] saving")
    job.stop()
    assert job.wait() == [143]
    assert files_in(job.leader.root / "model") == ["checkpoints/best.pt", "checkpoints/other.pt", "model.pt"]
    assert zipfile.ZipFile(job.leader.root / "model/checkpoints/best.pt").read("data.pkl") == b"best.pt"
    assert job.events("warning")[0].data["verdict"]["summary"].endswith("empty or were open at the kill: model.pt")


def test_an_error_exit_is_not_taken_for_a_crash_on_the_way_out(cluster):
    job = cluster(1)
    script = "import atexit, os\natexit.register(os.abort)\nraise SystemExit(3)"
    verdict = job.start(job.script(script)).fails()
    assert verdict.cause == "user-exception"
    assert verdict.summary.startswith("rank 0 on algo-1 exited with code 3 at train.py:3")


def test_a_script_gets_40_seconds_to_save_on_sigterm_and_its_loader_workers_live(cluster):
    job = cluster()
    script = """
        import os, signal, time, torch
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
        next(batches)
        print("ready")
        while not stop:
            time.sleep(0.1)
        for _ in range(40):
            next(batches)
            time.sleep(1)
        open(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"] + "/saved.txt", "w").write(str(len(stop)))
    """
    plan = {"finalize": ["touch", "${model_dir}/finalized"], "artifacts": ["${checkpoint_dir}/saved.txt", "none"]}
    job.start(job.script(script), hang_timeout=10, **plan)
    for host in job.hosts:
        job.wait_for_text("] ready", host)
    job.stop(job.hosts[1:])  # which must tell the leader
    assert job.wait() == [143, 143]
    assert [(host.root / "checkpoints/saved.txt").read_text() for host in job.hosts] == ["1", "1"]
    assert files_in(job.leader.root / "model") == ["saved.txt"]
    assert not job.events("verdict")
    assert not any((host.root / "output/failure").exists() for host in job.hosts)


def test_a_stop_before_the_peers_have_come_ends_the_node(cluster):
    job = cluster()
    job.start("train.py", prepare=["true"], hosts=job.hosts[1:])
    wait_for(lambda: job.events("started", job.hosts[1]))
    job.stop(job.hosts[1:])
    assert job.wait(job.hosts[1:]) == [143]


def test_ranks_do_not_outlive_a_killed_agent(cluster):
    job = cluster(1)
    job.start(job.script("import time; print('up'); time.sleep(3600)"))
    job.wait_for_text("] up")
    job.stop(number=signal.SIGKILL)
    wait_for(lambda: not job.leader.processes())
