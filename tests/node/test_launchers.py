"""Scripts that start a launcher of their own: torchrun, accelerate launch, or torch.multiprocessing.spawn."""

import pytest

from tests.support.hosts import wait_for
from tests.support.nodes import SCRIPTS, files_in, needs_record

DDP = SCRIPTS / "ddp.py"
ONE_NODE = f'torchrun --standalone --nproc_per_node 2 {DDP} "$@"'
ALL_NODES = (
    'torchrun --nnodes "$SM_HOST_COUNT" --node_rank "$SM_CURRENT_HOST_RANK" --nproc_per_node 2 '
    f'--master_addr "$MASTER_ADDR" --master_port {{port}} {DDP} "$@"'
)


def start(job, script, *arguments, **plan):
    return job.start("bash", job.script(f"set -eu\n{script}\n", "run.sh"), *arguments, **plan)


def assert_one_model(job, world):
    results = job.completes().results()
    assert sorted((each["rank"], each["world"]) for each in results) == [(rank, world) for rank in range(world)]
    assert len({each["weights"] for each in results}) == 1
    assert files_in(job.leader.root / "model") == ["model.pt"]
    assert job.causes("warning") == []


@pytest.mark.parametrize(
    "script",
    [
        ONE_NODE,
        ALL_NODES.format(port="$MASTER_PORT"),
        f"export PYTHONPATH=.\naccelerate launch --multi_gpu --num_processes $NPROC_PER_NODE {DDP}",
    ],
    ids=["for one node", "for all nodes", "accelerate"],
)
@pytest.mark.thorough(brief=2)
def test_with_launcher_script_all_nodes_train_one_model(cluster, script):
    job = cluster()
    start(job, f"echo once on $NODE_RANK of $NNODES\n{script}", launcher="script", procs_per_node=2)
    assert_one_model(job, 4)
    for number, host in enumerate(job.hosts):
        assert host.log.count(f"once on {number} of 2") == 1
        for rank in (2 * number, 2 * number + 1):
            assert f"[rank {rank}] started: rank {rank} of 4" in host.log
            assert f'[rank {rank}] RESULT {{"rank": {rank},' in host.log
    assert job.events("usage")[-1].data.get("collectives", 20) == 20


def test_two_launches_with_long_work_on_one_node_between_them(cluster):
    launch = f"torchrun --standalone {DDP}"
    work = 'if [ "$NODE_RANK" = 1 ]; then for second in $(seq 16); do date >>log; sleep 1; done; fi'
    job = start(cluster(), f"{launch}\n{work}\n{ONE_NODE}", launcher="script", hang_timeout=10).completes()
    assert [each["world"] for each in job.results()] == [2, 4, 4] * 2
    assert not job.events("verdict")


@needs_record
@pytest.mark.parametrize(
    ("script", "plan"),
    [(ONE_NODE, {"launcher": "script"}), (ALL_NODES.format(port=29533), {})],
    ids=["launcher: script", "once per node anyway"],
)
@pytest.mark.thorough(brief=1)
def test_a_hang_below_a_launcher_is_ended_and_its_rank_named(cluster, script, plan):
    verdict = start(cluster(), script, "--fault", "0:2:3:sleep", hang_timeout=10, **plan).fails()
    assert (verdict.cause, verdict.ranks, verdict.nodes) == ("rank-stalled", [2], ["algo-2"])
    assert "is stuck at " in verdict.summary
    assert "ranks 0-1, 3 wait in all_reduce" in verdict.summary


@pytest.mark.parametrize(
    ("fault", "cause", "says"),
    [("exception", "user-exception", "ddp.py:21: planted"), ("sigkill", "external-signal", "SIGKILL")],
)
@pytest.mark.thorough(brief=1)
def test_a_crash_below_a_launcher_names_the_rank_and_not_those_that_the_launcher_ended(cluster, fault, cause, says):
    job = cluster()
    start(job, ONE_NODE, "--save-every", 2, "--fault", f"0:3:3:{fault}", launcher="script", restarts=1).completes()
    (verdict,) = [event.data["verdict"] for event in job.events("verdict")]
    assert (verdict["cause"], verdict["ranks"]) == (cause, [3])
    assert says in verdict["summary"]
    assert [each["first"] for each in job.results()] == [2] * 4


def test_a_crash_that_the_scripts_exit_code_hides_is_warned_of(cluster):
    job = start(cluster(1), f"python {DDP} --fault 0:0:3:exception | cat").completes()
    warning = job.events("warning")[0].data["verdict"]
    assert (warning["cause"], warning["ranks"]) == ("user-exception", [0])
    assert "pipefail" in warning["advice"]


def test_a_launcher_for_one_node_is_warned_of_as_soon_as_it_trains(cluster):
    job = start(cluster(), ONE_NODE.replace("node 2", "node 1"), "--steps", 10**6, "--pace", 0.1)
    warning = wait_for(lambda: job.events("warning"))[0].data["verdict"]
    assert warning["cause"] == "no-process-group"
    assert "torchrun that the script started trains a model of its own" in warning["summary"]
    assert "launcher: script" in warning["advice"]


def test_a_launcher_per_rank_is_warned_of_at_once_with_the_fix(cluster):
    job = start(cluster(), ALL_NODES.format(port=29533), procs_per_node=2)
    warning = wait_for(lambda: job.events("warning"))[0].data["verdict"]
    assert warning["cause"] == "launcher-conflict"
    assert "starts torchrun 2 times a node" in warning["summary"]
    assert "launcher: script" in warning["advice"]


SAVES_ON_SIGTERM = """
    import os, signal, sys, time, torch, torch.distributed as dist

    def main(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        stop = []
        if rank == 0:  # the other dies at once, which a launcher would pass on
            signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"))
        dist.barrier()
        os.write(1, b"ready\\n")  # in one write, as the ranks share the script's pipe
        while not stop:
            time.sleep(0.1)
        dist.distributed_c10d._get_default_store().set("saving", "now")  # which its launcher may be serving
        for _ in range(8):
            next(batches)
            time.sleep(0.5)
        open(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"] + "/saved.txt", "w").write(str(len(stop)))

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2) if sys.argv[1:] else main(int(os.environ["RANK"]))
"""


@pytest.mark.parametrize("script", ["torchrun --standalone --nproc_per_node 2 train.py", "python train.py spawn"])
@pytest.mark.thorough(brief=1)
def test_a_stop_reaches_each_rank_once_and_its_launcher_does_not_cut_the_save_short(cluster, script):
    job = cluster(1)
    job.script(SAVES_ON_SIGTERM)
    start(job, f"main() {{ {script}; touch went-on; }}\nmain | cat", launcher="script")
    wait_for(lambda: job.leader.log.count("] ready") == 2, 240)
    job.stop()
    assert job.wait() == [143]
    assert (job.leader.root / "checkpoints/saved.txt").read_text() == "1"
    assert not (job.code / "went-on").exists()


@needs_record
@pytest.mark.parametrize(
    ("method", "fault", "cause"), [("fork", "time.sleep(3600)", "rank-stalled"), ("spawn", "1 / 0", "user-exception")]
)
@pytest.mark.thorough(brief=1)
def test_ranks_that_the_script_starts_by_itself_are_watched(cluster, method, fault, cause):
    job = cluster(1)
    script = f"""
        import time, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.barrier()
            if rank:
                {fault}
            dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="{method}")
    """
    verdict = job.start(job.script(script), hang_timeout=10).fails()
    assert (verdict.cause, verdict.ranks) == (cause, [1])
    assert "at train.py:7" in verdict.summary
