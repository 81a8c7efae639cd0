"""Generated ways to save, with faults at any point. `python -m benchmarks.interruptions` runs dozens of real ones."""

import time
from types import SimpleNamespace

import pytest

from orchestrator.node.leader.checkpoints import watcher
from tests.support.interruptions import interrupt
from tests.support.saving import Job

BATCH = 50
# Two faults each. Only the first are quick enough for `make check`.
BATCHES = [pytest.param(first, marks=[pytest.mark.heavy] * (first >= 100)) for first in range(0, 1000, BATCH)]


def shortfalls(job):
    """Yield each way in which a simulated job did worse than the checkpoints promise."""
    style = job.style
    yield from (warning for warning in job.warnings if isinstance(warning, str) or warning.cause == "unknown")
    for number, (fault, saved, promised, resumed) in enumerate(job.trace):
        is_mirrored = (fault, job.sync) == ("spot", "sagemaker")
        # SageMaker's sync leaves two gaps: until a new container's first backup is uploaded, and when a script that
        # keeps two checkpoints saves two more before either is uploaded.
        has_gap = is_mirrored and (style.keep == 2 or (number and job.trace[0][0] != "kill"))
        if not isinstance(resumed, int):
            # Before the first state has reached S3, nothing tells half an upload from a user's own files.
            if not (is_mirrored and not promised) and not (has_gap and job.warnings):
                yield f"after a {fault}: {resumed!r}"
        elif resumed < promised and not has_gap:
            yield f"after a {fault}: step {resumed}, though {promised} was committed"
        elif fault != "spot" and resumed < saved - 2 and (style.known_format or style.between_saves > 1):
            yield f"after a {fault}: step {resumed}, though {saved} was saved"


@pytest.mark.parametrize("first", BATCHES)
@pytest.mark.thorough(brief=5)
def test_a_job_resumes_from_a_complete_save_no_older_than_the_last_commit(first, monkeypatch):
    monkeypatch.setattr(watcher, "time", SimpleNamespace(time=time.time, process_time=lambda: 0))  # the same every time
    jobs = {seed: Job(seed).run() for seed in range(first, first + BATCH)}
    assert {seed: found for seed, job in jobs.items() if (found := list(shortfalls(job)))} == {}
    assert sum(promised > 0 for job in jobs.values() for _, _, promised, _ in job.trace) > BATCH


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [*range(1, 7), 0])  # 0 is the slowest by far
@pytest.mark.thorough(brief=2)
def test_so_does_a_real_one(seed, tmp_path):
    summary, misses, log = interrupt(seed, tmp_path)
    assert not misses, f"{summary}\n{log}"
