"""Finds a run by its name or by that of any of its jobs.

One on this machine is found without boto3 or the network.
"""

import re
from pathlib import Path
from typing import Any

from orchestrator.backends import backend_named
from orchestrator.backends.base import Backend
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.contract.relaunch import (
    MANIFEST_VARIABLE,
    run_of,
    variable_of,
)
from orchestrator.runs.jobs import RunJobs, find_job_names

_JOB_NAME = re.compile(r"arn:.*|[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")


def find_run(name: str, region: str | None = None, sagemaker: Backend | None = None) -> RunJobs:
    """Find the run of this name on this machine, or else the SageMaker training job of this name or ARN.

    A caller that looks for many passes one backend for the region.
    """
    if folder := RunFolder.find(name):
        return _run_of_job(name, folder.request, folder.backend, backend_named(folder.backend))
    if (folder := RunFolder.find_queued(name)) and folder.manifest.exists():
        return _with_manifest(name, folder.backend, backend_named(folder.backend))
    if RunFolder.of_sweep(name):
        raise NoSuchRunError(f"{name} is a sweep; name one of its runs, which `orchestrator status {name}` lists")
    if not _JOB_NAME.fullmatch(name):
        raise NoSuchRunError(f"{name} is not the name of a run; `orchestrator list --on local` shows this machine's")
    backend = sagemaker or backend_named("sagemaker", region)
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
    jobs = _with_manifest(location, on, backend)
    try:
        jobs.describe()
    except OrchestratorError as error:
        if not error.transient:  # the jobs can still be read and stopped
            jobs = RunJobs(run_of(location), on, backend)
            names = find_job_names(backend, jobs.run_name, request)
            jobs.job_names = names if name in names else [name]
            jobs.problem = f"relaunches are not shown, and a run between two jobs cannot be stopped: {error}"
    return jobs


def _with_manifest(location: str, on: str, backend: Backend) -> RunJobs:
    from orchestrator.runs.relaunch.jobs import ManifestJobs  # most runs have none, and need not wait for this

    return ManifestJobs(location, on, backend)


def _aws_is_not_set_up(error: OrchestratorError) -> bool:
    from botocore.exceptions import NoCredentialsError  # slow to import

    return isinstance(error, UsageError) or isinstance(error.__cause__, NoCredentialsError)
