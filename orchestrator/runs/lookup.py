"""Lists runs, and finds one by its name or by that of any of its jobs.

One on this machine is found without boto3 or the network.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.backends import backend_named
from orchestrator.backends.base import Backend, Description
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.contract.relaunch import (
    MANIFEST_VARIABLE,
    MAX_JOBS,
    NONCE_VARIABLE,
    job_name,
    may_be_later_job,
    run_of,
    variable_of,
)
from orchestrator.runs.jobs import RunJobs

_JOB_NAME = re.compile(r"arn:.*|[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")


def find_run(name: str, region: str | None = None) -> RunJobs:
    """Find the run of this name on this machine, or else the SageMaker training job of this name or ARN."""
    if folder := RunFolder.find(name):
        return _run_of_job(name, folder.request, folder.backend, backend_named(folder.backend))
    if not _JOB_NAME.fullmatch(name):
        raise NoSuchRunError(f"{name} is not the name of a run; `orchestrator list --on local` shows this machine's")
    backend = backend_named("sagemaker", region)
    try:
        job = backend.describe(name)
    except NoSuchRunError:
        if not name.startswith("arn:") and (location := backend.find_manifest(name)):  # it may be waiting for quota
            return _with_manifest(location, "sagemaker", backend)
        raise
    except OrchestratorError as error:
        kind = NoSuchRunError if _aws_is_not_set_up(error) else OrchestratorError
        raise kind(
            f"there is no run named {name} on this machine, and SageMaker could not be asked: {error}"
        ) from error
    return _run_of_job(job.name, job.request, "sagemaker", backend)


def list_runs(on: str, backend: Backend, limit: int) -> list[Description]:
    """List a backend's runs, newest first. The jobs of a run that has a manifest make one entry."""
    listed = {job.name: job for job in backend.runs(limit)}
    is_cut_off = len(listed) >= limit
    locations = backend.open_manifests()
    for name in [name for name in listed if may_be_later_job(name)]:
        with suppress(OrchestratorError):
            locations += filter(None, [variable_of(backend.describe(name).request, MANIFEST_VARIABLE)])
    for location in dict.fromkeys(locations):
        with suppress(OrchestratorError):  # its jobs are then listed one by one
            run = _with_manifest(location, on, backend).describe()
            for job in run.jobs or ():
                listed.pop(job.name, None)
            listed[run.name] = run
    if is_cut_off and len(listed) < limit:  # later jobs took the places of older runs
        return list_runs(on, backend, 2 * limit)[:limit]
    return sorted(listed.values(), key=lambda run: run.created, reverse=True)[:limit]


def names_a_run(source: str) -> bool:
    """Tell a run's name from a path. A run on this machine goes before a folder of its name, which ./NAME selects."""
    if source.startswith("arn:"):
        return True
    if not source.replace("-", "").isalnum():
        return False
    return not Path(source).exists() or RunFolder.find(source) is not None


def _run_of_job(name: str, request: dict[str, Any], on: str, backend: Backend) -> RunJobs:
    if not (location := variable_of(request, MANIFEST_VARIABLE)):
        return RunJobs(name, on, backend)
    try:
        jobs = _with_manifest(location, on, backend)
        jobs.describe()
        return jobs
    except OrchestratorError as error:
        if error.transient:
            raise
        problem = f"relaunches and notifications are not shown, and a run between two jobs cannot be stopped: {error}"
    # The jobs can still be read and stopped, as their names follow from the run's.
    jobs = RunJobs(run_of(location), on, backend)
    jobs.job_names, jobs.problem = [], problem
    for number in range(1, MAX_JOBS + 1):
        try:
            jobs.job_names.append(
                backend.describe(job_name(jobs.run_name, variable_of(request, NONCE_VARIABLE) or "", number)).name
            )
        except NoSuchRunError:
            break
    jobs.job_names = jobs.job_names if name in jobs.job_names else [name]
    return jobs


def _with_manifest(location: str, on: str, backend: Backend) -> RunJobs:
    from orchestrator.runs.relaunch.jobs import ManifestJobs  # most runs have none, and need not wait for this

    return ManifestJobs(run_of(location), on, backend, backend.control(location))


def _aws_is_not_set_up(error: OrchestratorError) -> bool:
    from botocore.exceptions import NoCredentialsError  # slow to import

    return isinstance(error, UsageError) or isinstance(error.__cause__, NoCredentialsError)
