"""The functions of the Python API that start, find, compare, diagnose and remove runs.

Each imports its slow modules when it is called, so that the other verbs start quickly.
"""

import re
import time
from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, get_args

from orchestrator.backends import backend_named
from orchestrator.backends.base import Description, State
from orchestrator.contract.durations import parse_duration
from orchestrator.contract.errors import UsageError
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.contract.verdict import Verdict
from orchestrator.runs import listing
from orchestrator.runs.jobs import RunJobs
from orchestrator.runs.lookup import find_run, names_a_run
from orchestrator.runs.run import Run

if TYPE_CHECKING:
    from orchestrator.job.spec.model import Job
    from orchestrator.job.variations import Over
    from orchestrator.runs.experiments.comparison import Comparison
    from orchestrator.runs.experiments.finding import Named
    from orchestrator.runs.experiments.removal import Removal
    from orchestrator.runs.experiments.sweep import Sweep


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


def list_runs(
    on: str = "sagemaker",
    *,
    limit: int = 50,
    region: str | None = None,
    name: str | None = None,
    state: str | Iterable[str] | None = None,
    since: str | None = None,
) -> list[Description]:
    """List a backend's runs, newest first. `name` is a glob, and `since` a duration such as `7d`."""
    states = [one.lower() for text in ([state] if isinstance(state, str) else state or ()) for one in text.split(",")]
    if unknown := set(states) - set(get_args(State)):
        raise UsageError(f"there is no state {min(unknown)!r}; choose from {', '.join(get_args(State))}")
    wanted = listing.RunFilter(name or "*", states, time.time() - _seconds(since) if since else 0)
    return listing.list_runs(on, backend_named(on, region), limit, wanted)


def sweep(
    job: "Job",
    over: "Over",
    on: str = "sagemaker",
    *,
    samples: int | None = None,
    seed: int | None = None,
    parallel: int | None = None,
    name: str | None = None,
    from_run: str | Run | None = None,
    detach: bool = False,
    progress: Progress = no_progress,
) -> "Sweep":
    """Queue a run for each variation of the job, and return once the first have started.

    `over` is a map such as `{"hyperparameters.lr": [0.1, 0.01]}`, or texts as for `--over`.
    """
    from orchestrator.job.variations import variations
    from orchestrator.runs.experiments.launch import SweepLaunch

    each, origin = variations(over, samples, seed), from_run.jobs if isinstance(from_run, Run) else from_run
    launch = SweepLaunch.of(job, on, each, name=name, parallel=parallel, from_run=origin, progress=progress)
    return launch.submit(progress, detach=detach)


def attach_sweep(name: str, *, region: str | None = None) -> "Sweep":
    """Return the sweep of this name."""
    from orchestrator.runs.experiments.finding import find_run_or_sweep

    if isinstance(found := find_run_or_sweep(name, region), RunJobs):
        raise UsageError(f"{name} is one run, and not a sweep; use attach")
    return found


def compare(*runs: "Named", by: str | None = None, max: bool = False, region: str | None = None) -> "Comparison":
    """Return a row for each of these runs and of these sweeps' runs. The lowest `by` comes first, unless `max`."""
    from orchestrator.runs.experiments.comparison import Comparison
    from orchestrator.runs.experiments.finding import find_runs

    return Comparison(find_runs(runs, region, may_be_stale=True), by, max)


def rm(*runs: "Named", older_than: str | None = None, on: str | None = None, region: str | None = None) -> list[str]:
    """Delete ended runs and sweeps with their models and checkpoints, without asking. Return notes on what remains."""
    removals = plan_rm(runs, older_than, on, region)
    kept = [
        f"{place.location} was left: {place.why_kept}" for one in removals for place in one.places if place.why_kept
    ]
    return [*kept, *(note for removal in removals for note in removal.carry_out())]


def plan_rm(runs: Sequence["Named"], older_than: str | None, on: str | None, region: str | None) -> list["Removal"]:
    from orchestrator.runs.experiments.removal import plan_removal, plan_removal_of_old

    if bool(runs) == bool(older_than):
        raise UsageError("name the runs or sweeps to delete, or give --older-than, but not both")
    if not older_than:
        return plan_removal(runs, on, region)
    if re.fullmatch(r"[\d.]+ ?m", older_than.strip().lower()):
        raise UsageError(f"--older-than {older_than} could mean minutes or months; write it in d, h or s, as in 180d")
    return plan_removal_of_old(on or "sagemaker", _seconds(older_than), region)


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


def _seconds(duration: str) -> float:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise UsageError(str(error)) from None
