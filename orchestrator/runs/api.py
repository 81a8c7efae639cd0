"""The functions of the Python API that start, find and diagnose runs."""

from os import PathLike, fspath
from typing import TYPE_CHECKING

from orchestrator.backends import backend_named
from orchestrator.backends.base import Description
from orchestrator.contract.errors import UsageError
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.contract.verdict import Verdict
from orchestrator.runs import listing
from orchestrator.runs.lookup import find_run, names_a_run
from orchestrator.runs.run import Run

if TYPE_CHECKING:
    from orchestrator.job.spec.model import Job


def submit(
    job: "Job",
    on: str = "sagemaker",
    *,
    name: str | None = None,
    from_run: str | Run | None = None,
    detach: bool = False,
    progress: Progress = no_progress,
) -> Run:
    """Start a run, and return once it has started. With `from_run`, it trains on from a copy of that run's checkpoints.

    Unless detached, a run on this machine ends when the calling process does.
    """
    from orchestrator.runs.launch import Launch  # the job model is slow to import

    origin = from_run.jobs if isinstance(from_run, Run) else from_run
    return Run.of(Launch.of(job, on, name=name, from_run=origin, progress=progress).submit(progress, detach=detach))


def attach(name: str, *, region: str | None = None) -> Run:
    """Return the run of this name on this machine, or else the SageMaker training job of this name or ARN."""
    return Run.of(find_run(name, region))


def list_runs(on: str = "sagemaker", *, limit: int = 50, region: str | None = None) -> list[Description]:
    """List a backend's runs, newest first."""
    return listing.list_runs(on, backend_named(on, region), limit)


def diagnose(*sources: Run | str | PathLike[str], region: str | None = None) -> Verdict:
    """Find the first cause of a failure, given one run or its name, or files and folders with one job's logs."""
    from orchestrator.runs.diagnosis import diagnose_files  # the signatures are slow to compile

    match sources:
        case [Run() as run]:
            return run.diagnose()
        case [str() as name] if names_a_run(name):
            return attach(name, region=region).diagnose()
    paths = [fspath(source) for source in sources if not isinstance(source, Run)]
    if len(paths) < len(sources):
        raise UsageError("a run is diagnosed alone; give one run, or files and folders of logs")
    return diagnose_files(paths)
