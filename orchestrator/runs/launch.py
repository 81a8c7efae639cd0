"""From a job, or from an earlier run, to a started run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.backends import backend_named, notes
from orchestrator.backends.base import Backend, Review
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.errors import UsageError
from orchestrator.contract.layout import PLAN_CHANNEL
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.job.assemble import make_submission, resumed_submission
from orchestrator.job.loading import for_backend
from orchestrator.job.names import run_name
from orchestrator.job.request.stored import JOB_FILE, read_stored_job
from orchestrator.job.request.submission import Submission
from orchestrator.job.spec.model import Job
from orchestrator.runs.checkpoints.copying import CheckpointSource
from orchestrator.runs.lookup import attach
from orchestrator.runs.run import Run


def submit(
    job: Job,
    on: str = "sagemaker",
    *,
    name: str | None = None,
    from_run: str | Run | None = None,
    detach: bool = False,
    progress: Progress = no_progress,
) -> Run:
    """Returns once the run has started. Unless detached, a run on this machine ends when the calling process does.

    With `from_run`, it trains on from a copy of that run's checkpoints.
    """
    return Launch.of(job, on, name=name, from_run=from_run, progress=progress).go(progress, detach=detach)


@dataclass(frozen=True)
class Launch:
    """A run that is ready but has not started, so that it can be shown, reviewed and confirmed first."""

    on: str
    backend: Backend
    submission: Submission
    origin: CheckpointSource | None = None

    @classmethod
    def of(
        cls,
        job: Job,
        on: str,
        *,
        name: str | None = None,
        from_run: str | Run | None = None,
        dry_run: bool = False,
        progress: Progress = no_progress,
    ) -> "Launch":
        backend = backend_named(on)
        job = for_backend(job, on)
        name = run_name(job.name, name)
        origin = None if from_run is None else CheckpointSource.of(_run_on(from_run, on, job.region), trains_again=True)
        target = backend.resolve(job, dry_run=dry_run, progress=progress)
        submission = make_submission(job, target, name, dry_run=dry_run)
        if origin:
            submission.warnings.extend(origin.review(submission.plan))
        return cls(on, backend, submission, origin)

    @classmethod
    def resuming(cls, run: Run, overrides: Iterable[str] | Mapping[str, Any], *, name: str | None = None) -> "Launch":
        description = run.describe()
        channels = [channel["ChannelName"] for channel in description.request.get("InputDataConfig", ())]
        if description.state == "completed":
            raise UsageError(
                f"{run.name} completed, so there is nothing to resume; "
                f"`orchestrator submit JOB.yaml --from {run.name}` trains on from its checkpoint"
            )
        if description.state not in ("stopped", "failed"):
            raise UsageError(f"{run.name} is still {description.state}; `orchestrator stop {run.name}` ends it first")
        if PLAN_CHANNEL not in channels:
            raise UsageError(f"{run.name} was not submitted by orchestrator, so its code and plan are not known")
        origin = CheckpointSource.of(run, trains_again=False)
        stored = run.backend.read_staged(run.name, PLAN_CHANNEL, JOB_FILE)
        name = run_name(str(read_stored_job(stored)[0]["name"]), name)
        submission = resumed_submission(stored, description.request, overrides, name, run.on)
        submission.warnings.extend(origin.review(submission.plan))
        return cls(run.on, run.backend, replace(submission, resumes=run.name), origin)

    def go(self, progress: Progress, *, detach: bool) -> Run:
        """Reviews, stages and starts without asking."""
        for warning in [*self.submission.warnings, *self.review().warnings]:
            progress(f"warning: {warning}", 0, None)
        self.stage(progress)
        return self.start(detach=detach)

    def review(self) -> Review:
        """Raises OrchestratorError for what is sure to fail."""
        # The verbs find a run by its name alone, so a local run would hide a job that is billing from `stop`.
        name = self.submission.name
        if taken := RunFolder.find(name):
            raise taken.name_taken()
        if self.on != "sagemaker" and notes.region_of(name):
            raise UsageError(f"a job named {name} was submitted to SageMaker from here; choose another --name")
        return self.backend.review(self.submission)

    def stage(self, progress: Progress) -> None:
        self.backend.stage(self.submission, progress)
        if self.origin:
            with self.backend.new_checkpoint_store(self.submission) as store:
                self.origin.copy_to(store, self.submission.plan, progress)

    def start(self, *, detach: bool) -> Run:
        self.backend.start(self.submission, detach=detach)
        return Run(self.submission.name, self.on, self.backend)


def _run_on(run: str | Run, on: str, region: str | None) -> Run:
    if isinstance(run, str):
        run = attach(run, region=notes.region_of(run) or region)
    if run.on != on:
        raise UsageError(
            f"{run.name} is a run on {run.on}, and its checkpoints cannot be copied to {on}; "
            f"submit with --on {run.on}, or make an input of `orchestrator download {run.name} DIR --checkpoint`"
        )
    return run
