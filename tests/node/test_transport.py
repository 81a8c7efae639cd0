"""The search for a transport. There is no NCCL here, so a sitecustomize breaks Gloo in the ways that NCCL breaks."""

import pytest

from tests.support.nodes import REPOSITORY, SCRIPTS

BREAK_ALL_REDUCE = """
    import os
    if "RANK" in os.environ:
        import torch.distributed as dist
        real = dist.all_reduce
        def all_reduce(*args, **kwargs):
            if {broken}:
                raise RuntimeError("Cuda failure 217 'peer access is not supported between these two devices'")
            return real(*args, **kwargs)
        dist.all_reduce = all_reduce
"""


def start(job, broken, *train, **plan):
    job.script(BREAK_ALL_REDUCE.format(broken=broken), "sitecustomize.py")
    return job.start(*train, env={"PYTHONPATH": f"{REPOSITORY}:{job.code}"}, restarts=1, **plan)


def trials(job):
    return [(event.data["setting"], event.data["works"]) for event in job.events("transport")]


def test_a_job_that_fails_in_its_first_collective_goes_on_without_p2p(cluster):
    job = start(cluster(), '"NCCL_P2P_DISABLE" not in os.environ', SCRIPTS / "ddp.py").completes()
    assert trials(job) == [("the default", False), ("NCCL_P2P_DISABLE=1", True)]
    assert job.causes("warning") == ["transport-fallback"]
    assert "THE JOB NOW RUNS WITH NCCL_P2P_DISABLE=1: GPUs within a node talk through host memory" in job.leader.log
    assert len({each["weights"] for each in job.results()}) == 1


@pytest.mark.thorough(brief=0)
def test_gloo_stands_in_for_nccl_only_when_allowed(cluster):
    broken = '"ORCHESTRATOR_FORCE_GLOO" not in os.environ'
    script = """
        import json, torch.distributed as dist
        dist.init_process_group("nccl")
        print("RESULT", json.dumps(dist.get_backend()))
    """
    job = cluster(1)
    start(job, broken, job.script(script), test_transport_first=True, allow_gloo=True).completes()
    assert job.results() == ["gloo"]
    assert job.events("transport")[-1].data["gigabytes_per_second"] > 0

    job = cluster(1)
    verdict = start(job, broken, job.script(script), test_transport_first=True).fails()
    assert verdict.cause == "p2p-failure"
    assert [works for _, works in trials(job)] == [False] * 3
