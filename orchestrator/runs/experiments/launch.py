"""Prepares a sweep's runs, and puts them in its queue."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.backends import backend_named, notes
from orchestrator.backends.base import Review
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.contract.relaunch import SWEEP_TAG, sweep_run_name
from orchestrator.job.assemble import make_submission
from orchestrator.job.loading import for_backend
from orchestrator.job.names import NAME_LIMIT, run_name
from orchestrator.job.packing import Packer
from orchestrator.job.request.submission import SweepPlace, Target, checkpoint_prefix
from orchestrator.job.spec.model import Job, as_tree
from orchestrator.job.variations import MAX_RUNS
from orchestrator.runs.experiments.sweep import Sweep
from orchestrator.runs.jobs import RunJobs
from orchestrator.runs.launch import Launch, check_name_is_free, checkpoints_of, report_warnings
from orchestrator.runs.relaunch.jobs import ManifestJobs
from orchestrator.runs.relaunch.local import start_decider
from orchestrator.runs.relaunch.starting import queue_run
from orchestrator.runs.relaunch.sweeps import runs_of_sweep

# Runs that differ only in these need the same of the account, so it is asked once.
_SCRIPTS_OWN_KEYS = ("hyperparameters", "env", "tags", "train")


@dataclass(frozen=True)
class SweepLaunch:
    """A sweep that is ready but has not started, so that it can be shown, reviewed and confirmed first."""

    sweep: Sweep  # which gets its runs as they are queued
    parallel: int
    variations: Sequence[Mapping[str, Any]]
    launches: list[Launch]
    kinds: list[Launch]  # one for each set of runs that need the same of the account

    @classmethod
    def of(
        cls,
        job: Job,
        on: str,
        variations: Sequence[Mapping[str, Any]],
        *,
        name: str | None = None,
        parallel: int | None = None,
        from_run: str | RunJobs | None = None,
        dry_run: bool = False,
        progress: Progress = no_progress,
    ) -> "SweepLaunch":
        """Build and check every run's request. By default all go on at once on SageMaker, and one on this machine."""
        if parallel is not None and parallel < 1:
            raise UsageError("parallel must be 1 or more")
        parallel = min(len(variations), parallel or (MAX_RUNS if on == "sagemaker" else 1))
        name = run_name(job.name, name, NAME_LIMIT - len(f"-{MAX_RUNS}"))
        jobs = [_varied(job, on, {**overrides, f"tags.{SWEEP_TAG}": name}, overrides) for overrides in variations]
        backend, packer, origin = backend_named(on), Packer(), checkpoints_of(from_run, on, job)
        targets: dict[str, Target] = {}
        kinds: dict[str, Launch] = {}
        launches = []
        for number, one in enumerate(jobs, 1):
            kind = repr({key: value for key, value in as_tree(one).items() if key not in _SCRIPTS_OWN_KEYS})
            if kind not in targets:
                targets[kind] = backend.resolve(one, dry_run=dry_run, progress=progress)
            submission = make_submission(
                one, targets[kind], sweep_run_name(name, number), dry_run=dry_run, packer=packer
            )
            assert submission.policy, "its tag gives the run a manifest"
            submission = replace(
                submission, policy=replace(submission.policy, sweep=SweepPlace(name, number, parallel))
            )
            if origin and kind not in kinds:
                submission.warnings.extend(origin.review(submission.plan))
            prices = kinds[kind].prices if kind in kinds else None
            launches.append(Launch(on, backend, submission, origin).with_manifest(dry_run=dry_run, prices=prices))
            kinds.setdefault(kind, launches[-1])
        prefixes = Counter(checkpoint_prefix(launch.submission.request) for launch in launches)
        if shared := next((prefix for prefix, count in prefixes.items() if prefix and count > 1), None):
            raise UsageError(
                f"the runs would overwrite each other's checkpoints in {shared}; remove sagemaker.CheckpointConfig"
            )
        return cls(Sweep(name, on, backend, []), parallel, variations, launches, list(kinds.values()))

    @property
    def on(self) -> str:
        return self.sweep.on

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for launch in self.launches for warning in launch.warnings))

    def submit(self, progress: Progress, *, detach: bool) -> Sweep:
        """Review, stage and start the sweep without asking."""
        review = self.review()
        if self.on == "sagemaker" and (most := self.most_dollars()):
            progress(f"The instances of all the runs cost at most ${most:,.2f}", 0, None)
        report_warnings(self.warnings, review, progress)
        self.stage(progress)
        return self.start(detach=detach)

    def review(self) -> Review:
        """Run the checks that come before any money is spent. Raise OrchestratorError for what is sure to fail."""
        name, on, backend = self.sweep.name, self.sweep.on, self.sweep.backend
        for one in (name, *(launch.submission.name for launch in self.launches)):
            check_name_is_free(one, on)
        if on == "sagemaker":
            names = {launch.submission.name for launch in self.launches}
            if taken := next((job.name for job in backend.runs(containing=f"{name}-") if job.name in names), None):
                raise UsageError(f"a job named {taken} already exists; choose another --name")
            with suppress(NoSuchRunError):
                if runs_of_sweep(name, backend.manifests()) or backend.find_manifest(name) or backend.describe(name):
                    raise UsageError(f"a run or sweep named {name} already exists; choose another --name")
        reviews = [backend.review(launch.submission) for launch in self.kinds]
        warnings = list(dict.fromkeys(warning for review in reviews for warning in review.warnings))
        unwatched = next(filter(None, (review.unwatched for review in reviews)), None)
        return replace(reviews[0], warnings=warnings, unwatched=unwatched)

    def most_dollars(self) -> float | None:
        """Return the most that all the runs' instances can cost, or None if a price is not known."""
        each = [launch.most_dollars() for launch in self.launches]
        return None if None in each else sum(filter(None, each))

    def stage(self, progress: Progress) -> None:
        """Upload each file once, and copy the checkpoints that the runs start from."""

        def without_plans(label: str, done: int, total: int | None) -> None:
            if label != "Uploading plan":  # there is a small one for each run
                progress(label, done, total)

        uploads = {upload.uri: upload for launch in self.launches for upload in launch.submission.uploads}
        self.sweep.backend.stage(replace(self.launches[0].submission, uploads=list(uploads.values())), without_plans)
        for launch in self.launches:
            launch.copy_checkpoints(progress)

    def start(self, *, detach: bool) -> Sweep:
        """Queue all the runs, and start those whose turn it is. If some cannot be queued, the others are stopped."""
        sweep = self.sweep
        try:
            for launch in self.launches:
                assert launch.manifest
                sweep.jobs.append(queue_run(sweep.on, sweep.backend, launch.manifest))
        except BaseException:
            with suppress(OrchestratorError):  # the write that was cut short may have taken effect
                assert launch.manifest
                last = ManifestJobs(launch.manifest.location_of(launch.manifest.run), sweep.on, sweep.backend)
                sweep.jobs += [last] if last.manifest.nonce == launch.manifest.nonce else []
            sweep.stop()
            raise
        if region := sweep.jobs[0].manifest.region:
            notes.remember_region(sweep.name, region)
            sweep.supervise()
        else:
            start_decider(sweep.name, [jobs.run_name for jobs in sweep.jobs], detach=detach)
        return sweep


def _varied(job: Job, on: str, overrides: Mapping[str, Any], varied: Mapping[str, Any]) -> Job:
    try:
        return for_backend(job, on, overrides)
    except UsageError as error:
        raise blame_over(error, varied) from None


def blame_over(error: UsageError, varied: Mapping[str, Any]) -> UsageError:
    """Reword the mistakes in a job whose keys were varied, which the job's own checks take for `--set`."""
    text = str(error)
    for key in varied:
        hint = f"unknown key; for a hyperparameter, write hyperparameters.{key}"
        text = text.replace(f"--set {key}: unknown key; orchestrator schema lists them all", f"--over {key}: {hint}")
        text = text.replace(f"--set {key}:", f"--over {key}:")
    return UsageError(text)
