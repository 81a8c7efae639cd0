"""The model of entire jobs, on real hosts."""

from tests.support.models import read

SHARDS_THEN_A_CRASH = """
    import os, time, torch.distributed as dist
    from pathlib import Path
    model, rank, attempt = Path(os.environ["SM_MODEL_DIR"]), os.environ["RANK"], os.environ["ORCHESTRATOR_ATTEMPT"]
    assert not list(model.iterdir())
    (model / f"tokenizer-{rank}.model").write_text(attempt)
    if attempt == "0":
        (model / "best").mkdir()
        (model / f"best/shard-{rank}").write_text(rank)
        if rank == "1":
            file = open(model / "export.onnx", "w")
            print("half", file=file, flush=True)
        dist.init_process_group("gloo")
        dist.barrier()
        os.abort() if rank == "0" else time.sleep(3600)
    Path("/dev/shm/blob").write_text(f"cached on {rank}")
    (model / f"link-{rank}").symlink_to("/dev/shm/blob")
"""


def test_every_node_gets_back_what_it_saved_before_finalize_and_links_become_copies(cluster):
    job = cluster()
    finalize = ["cp", "${model_dir}/best/shard-0", "${model_dir}/exported"]
    job.start(job.script(SHARDS_THEN_A_CRASH), restarts=1, model_from="all", finalize=finalize).completes()
    assert [read(host.root / "model") for host in job.hosts] == [
        {"best/shard-0": b"0", "exported": b"0", "link-0": b"cached on 0", "tokenizer-0.model": b"1"},
        {"best/shard-1": b"1", "link-1": b"cached on 1", "tokenizer-1.model": b"1"},
    ]
    (warning,) = [event.data["verdict"]["summary"] for event in job.events("warning", job.hosts[1])]
    assert "from attempt 0: best/shard-1" in warning
    assert warning.endswith("open at the kill: attempt-0/model/export.onnx")
    assert (job.hosts[1].root / "output/data/algo-2/attempt-0/model/export.onnx").read_text() == "half\n"


def test_a_job_whose_weights_are_truncated_has_not_completed(cluster):
    script = """
        import atexit, os, signal, zipfile
        @atexit.register
        def save():
            with zipfile.ZipFile(os.environ["SM_MODEL_DIR"] + "/model.pt", "w") as file:
                file.writestr("data.pkl", bytes(100_000))
                os.kill(os.getpid(), signal.SIGKILL)
    """
    job = cluster(1)
    verdict = job.start(job.script(script)).fails()
    assert (verdict.cause, verdict.summary) == ("model-incomplete", "model files on algo-1 are truncated: model.pt")
    assert "SIGKILL" in verdict.evidence[0]


def test_a_full_disk_while_a_failed_job_collects_its_artifacts_is_warned_of(cluster):
    job = cluster(1)
    job.leader.run("mount -t tmpfs -o size=8m tmpfs /opt/ml/model")
    (job.code / "large.bin").write_bytes(bytes(9 << 20))
    (job.code / "small.bin").write_bytes(b"w")
    assert job.start(job.script("raise ValueError"), artifacts=["*.bin"]).fails().cause == "user-exception"
    warning = job.events("warning")[-1].data["verdict"]
    assert warning["cause"] == "disk-full"
    assert "large.bin could not be copied into the model" in warning["summary"]
    job.leader.run('test "$(ls -A /opt/ml/model)" = small.bin')
