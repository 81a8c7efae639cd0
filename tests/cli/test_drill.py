import pytest

from orchestrator import attach
from tests.support.command import leftovers, orchestrator, orchestrator_json, write_job

pytestmark = pytest.mark.heavy

SCRIPT = """
    import gc, os, pathlib, sys, time
    gc.disable()  # with the freeze, this saves about a third of what each of the many starts costs
    import torch, torch.distributed as dist
    gc.freeze()

    dist.init_process_group("gloo")
    last = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "last.pt")
    state = torch.load(last) if last.exists() and "--load" in sys.argv else {"step": 0, "total": 0}
    while state["step"] < 50:
        step = torch.tensor(state["step"])
        dist.all_reduce(step)
        state = {"step": state["step"] + 1, "total": state["total"] + int(step)}
        if dist.get_rank() == 0:
            torch.save(state, last.with_suffix(".partial"))
            last.with_suffix(".partial").replace(last)
        time.sleep(0.1)
    pathlib.Path(os.environ["SM_MODEL_DIR"], "total").write_text(str(state["total"]))
    dist.destroy_process_group()
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("faults", [("stall-rank", "kill-node", "spot"), ("kill-rank", "freeze-node")], ids="-".join)
@pytest.mark.thorough(brief=1)
def test_a_job_that_resumes_keeps_its_work_through_crashes_hangs_and_interruptions(tmp_path, faults):
    job = write_job(tmp_path, SCRIPT, nodes=2, spot=True, max_wait="2d", train="train.py --load", relaunch=1)
    result = orchestrator_json("drill", job, "--hang-timeout", "10s", *(f"--fault={fault}" for fault in faults))
    assert not leftovers()

    trials = {trial["fault"]: trial for trial in result["faults"]}
    assert {fault: (trial["outcome"], len(trial["runs"])) for fault, trial in trials.items()} == dict.fromkeys(
        faults, ("resumed", 1)
    )
    assert trials[faults[0]]["verdict"]["ranks"] == [1]
    lost = trials[faults[1]]["verdict"]
    assert (lost["cause"], lost["nodes"]) == ("node-lost", ["algo-2"])
    for fault, trial in trials.items():
        run = attach(trial["runs"][-1])
        run.download(tmp_path / fault)
        assert (tmp_path / fault / "model" / "total").read_text() == str(2 * sum(range(50)))
        assert (run.status().attempts, len(run.status().jobs)) == (2, 2 if fault.endswith("-node") else 1)
        assert (trial["noticed_seconds"] is None) == (fault == "spot")


def test_a_script_that_saves_but_never_loads_would_lose_its_work(tmp_path):
    shown = orchestrator(
        "drill", write_job(tmp_path, SCRIPT), "--fault", "kill-node", "--fault", "freeze-node", exits=100
    )
    rows = {line.split()[0]: line for line in shown.stdout.splitlines() if line}
    assert "started over" in rows["kill-node"] and "load the checkpoint" in shown.stdout
    assert "needs two nodes" in shown.stdout and "relaunch: 3" in shown.stdout


def test_no_fault_is_tried_on_a_job_that_fails_by_itself(tmp_path):
    result = orchestrator_json("drill", write_job(tmp_path, "", prepare="false"), exits=100)
    assert (result["passed"], result["faults"], result["baseline"]["verdict"]["cause"]) == (False, [], "step-failed")
