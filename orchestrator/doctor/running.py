"""Runs the doctor's job, from its price to its end. However this client ends, it stops the job first."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.aws import training
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.backends.base import FINAL_STATES
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.contract.layout import STOP_GRACE_SECONDS
from orchestrator.contract.progress import Progress, no_progress
from orchestrator.doctor import gathering
from orchestrator.doctor.checks import Checkup, judge
from orchestrator.doctor.facts import Facts
from orchestrator.doctor.privacy import hide, names_here, names_in
from orchestrator.job.instances import has_gpus
from orchestrator.job.loading import load_job
from orchestrator.job.spec.model import BuiltImage, Job, as_tree
from orchestrator.runs.launch import Launch
from orchestrator.runs.run import Run

JOB_FILE = Path(__file__).with_name("source") / "job.yaml"
# What the user's job has to say about where a job runs. Its size, code and time limit stay out.
BORROWED_KEYS = ("region", "role", "bucket", "vpc", "network_isolation", "tags", "image", "checkpoints.sync")
_BORROWED_FIELDS = ("OutputDataConfig", "VpcConfig", "EnableInterContainerTrafficEncryption")

_GPU_LIMIT = "20m"  # the image takes longer to pull, and that is billed
_USUAL_SECONDS = {False: 300, True: 600}  # a guess, by whether there are GPUs
_ENDING_SECONDS = STOP_GRACE_SECONDS + 60  # the results are uploaded after the grace, and that is billed too
_STOP_TRIES = 4


def doctor_job(
    job: Job | None = None,
    *,
    instance: str | None = None,
    region: str | None = None,
    progress: Progress = no_progress,
) -> Checkup:
    """Run a small two-node job on SageMaker, without asking, and return what held. `job` lends its role and such."""
    doctor = DoctorJob(job, instance=instance, region=region, progress=progress)
    if doctor.review():
        doctor.run()
    return doctor.checkup()


@dataclass(frozen=True)
class Cost:
    """What the job's instance time costs, on demand."""

    dollars_per_hour: float | None
    usual_seconds: int
    most_seconds: int  # the time limit, and the ending that follows it


class DoctorJob:
    """The doctor's job, which can be priced and confirmed first. Nothing is made or uploaded before `run`."""

    def __init__(self, like: Job | None, *, instance: str | None, region: str | None, progress: Progress) -> None:
        self._private = names_here()
        self._progress = progress
        self._job = load_job(JOB_FILE, _overrides(like, instance, region), on="sagemaker")
        with self._errors_hidden():
            self._dry_run = Launch.of(self._job, "sagemaker", dry_run=True, progress=self._report)
            self._aws = Aws(self._job.region)
        self._private |= names_in(self._dry_run.submission.request)
        self.name = self._dry_run.submission.name
        self.facts = Facts(self._dry_run.submission.request, self._aws.region, self._private)
        if like and isinstance(like.image, BuiltImage):
            self._report("warning: the job's image is not built for this; AWS's is used, unless `image` is a URI")

    def review(self) -> Cost | None:
        """Return the cost, or None if the job is sure to fail, which the checkup then explains."""
        try:
            review = self.facts.review = self._dry_run.review()
        except OrchestratorError as error:
            self.facts.errors["job"] = f"it was not started: {error}"
            return None
        for warning in (*self._dry_run.submission.warnings, *review.warnings):
            self._report(f"warning: {warning}")
        limit = self.facts.request["StoppingCondition"]["MaxRuntimeInSeconds"]
        return Cost(review.dollars_per_hour, _USUAL_SECONDS[has_gpus(self.facts.instance)], limit + _ENDING_SECONDS)

    def run(self) -> None:
        """Run the job, and leave its errors and AWS's for the checkup. Ctrl-C is raised once the job is stopped."""
        try:
            launch = Launch.of(self._job, "sagemaker", name=self.name)
            self.facts.request = launch.submission.request
            launch.stage(self._report)
            self._start_and_follow(launch)
        except OrchestratorError as error:
            self.facts.errors["job"] = str(error)
        except KeyboardInterrupt:
            self.facts.errors["job"] = "it was interrupted from this machine"
            raise
        gathering.collect(Run(self.name, "sagemaker", self._dry_run.backend), self.facts, self._aws)

    def checkup(self) -> Checkup:
        return judge(self.facts)

    def _start_and_follow(self, launch: Launch) -> None:
        run = None
        try:
            run = Run.of(launch.start(detach=True))
            observer = gathering.JobObserver(run, self.facts, self._report)
            self._progress(f"Started {self.name}; Ctrl-C stops it", 0, None)
            observer.until_ended()
        except BaseException as error:
            was_refused = not run and isinstance(error, AwsError | UsageError)
            has_ended = self.facts.description and self.facts.description.state in FINAL_STATES
            if not (was_refused or has_ended) and (message := self._stop()):
                with suppress(OSError):  # the terminal may be gone
                    self._progress(message, 0, None)
            raise

    def _stop(self) -> str | None:
        """Try to stop the job, and return what to tell the user."""
        problem = None
        for number in range(_STOP_TRIES):
            try:
                time.sleep(number and gathering.POLL_SECONDS)
                training.stop_job(self._aws, self.name)
                return f"Asked SageMaker to stop {self.name}, which takes up to {format_duration(_ENDING_SECONDS)}"
            except NoSuchRunError:  # a create call that was interrupted may still be on its way
                problem = None
            except (OrchestratorError, KeyboardInterrupt) as error:  # a second Ctrl-C must not leave it billing
                problem = self.facts.quote(error) or "interrupted"
        return problem and (
            f"warning: {self.name} may be billing until its time limit, as it could not be stopped; "
            f"run `orchestrator stop {self.name}`. The cause: {problem}"
        )

    def _report(self, label: str, done: int = 0, total: int | None = None) -> None:
        self._progress(hide(label, self._private), done, total)

    @contextmanager
    def _errors_hidden(self) -> Iterator[None]:
        try:
            yield
        except OrchestratorError as error:
            lent = {self._job.bucket: "bucket", (self._job.role or "").rpartition("/")[2]: "role"}
            error.args = (hide(str(error), self._private | {name: label for name, label in lent.items() if name}),)
            raise


def _overrides(like: Job | None, instance: str | None, region: str | None) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if like:
        tree = as_tree(like)
        overrides = {key: tree[key] for key in BORROWED_KEYS if key in tree}
        overrides |= {
            f"sagemaker.{field}": like.sagemaker[field] for field in _BORROWED_FIELDS if field in like.sagemaker
        }
        if isinstance(like.image, BuiltImage):
            del overrides["image"]
        if like.checkpoints.sync == "agent":
            overrides |= {"checkpoints.sync": "agent", "finalize": "script.py finalize agent"}
    if region:
        overrides["region"] = region
    if instance is not None:
        if not re.fullmatch(r"ml\.[a-z0-9-]+\.[a-z0-9]+", instance):
            raise UsageError(f"--instance takes one SageMaker type, such as ml.g4dn.xlarge, and {instance!r} is none")
        overrides |= {"instance": instance} | ({"max_runtime": _GPU_LIMIT} if has_gpus(instance) else {})
    return overrides
