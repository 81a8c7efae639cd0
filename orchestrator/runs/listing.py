"""Lists runs. The jobs of a run that has a manifest make one entry."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from orchestrator.backends.base import Backend, Description
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, may_be_later_job, run_of, variable_of

_THREADS = 8


def list_runs(on: str, backend: Backend, limit: int) -> list[Description]:
    """List a backend's runs, newest first."""
    listed = {job.name: job for job in backend.runs(limit)}
    is_cut_off = len(listed) >= limit
    since = min(job.created for job in listed.values()) if is_cut_off and listed else 0
    # A run whose first job completed has no more to tell.
    locations = [one for one in backend.manifests(since) if not _is_completed(listed.get(run_of(one)))]
    _merge(listed, locations, on, backend)
    for name in [name for name in listed if may_be_later_job(name)]:  # of runs in other buckets
        with suppress(OrchestratorError):
            if name in listed and (location := variable_of(backend.describe(name).request, MANIFEST_VARIABLE)):
                _merge(listed, [location], on, backend)
    if is_cut_off and len(listed) < limit:  # later jobs took the places of older runs
        return list_runs(on, backend, 2 * limit)[:limit]
    return sorted(listed.values(), key=lambda run: run.created, reverse=True)[:limit]


def _merge(listed: dict[str, Description], locations: list[str], on: str, backend: Backend) -> None:
    """Put each of these runs in the place of its jobs."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for found in filter(None, pool.map(partial(_summary, on, backend), locations)):
            run, jobs = found
            for job in jobs:
                listed.pop(job, None)
            listed.setdefault(run.name, run)


def _summary(on: str, backend: Backend, location: str) -> tuple[Description, list[str]] | None:
    from orchestrator.runs.relaunch.jobs import ManifestJobs  # most runs have no manifest, and need not wait for this

    with suppress(OrchestratorError):  # its jobs are then listed one by one
        return ManifestJobs(run_of(location), on, backend, backend.control(location)).summarise()
    return None


def _is_completed(job: Description | None) -> bool:
    return job is not None and job.state == "completed"
