"""Follows the doctor's job, and then collects what it left. What cannot be had is noted, and the rest goes on."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.aws import training
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.backends.base import FINAL_STATES, Description, LogLine
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.contract.state.payloads import EndedEvent
from orchestrator.doctor.checks.logs import LATEST_SECONDS
from orchestrator.doctor.facts import NODES, Facts
from orchestrator.doctor.source import script
from orchestrator.runs.run import Run

POLL_SECONDS = 2.0
START_SECONDS = 1800.0  # a job may wait days for GPUs
_OUTAGE_SECONDS = 120.0


class JobObserver:
    """Made as soon as the job has been created."""

    def __init__(self, run: Run, facts: Facts, progress: Progress) -> None:
        self._run, self._facts, self._progress = run, facts, progress
        self._created = self._answered = time.time()
        self._phase = ""

    def until_ended(self) -> None:
        """Raises OrchestratorError when the job cannot be seen, or gets no instances."""
        while not (job := self._look()) or not (_got_instances(job) or job.state in FINAL_STATES):
            if time.time() - self._created > START_SECONDS:
                raise OrchestratorError(f"it got no instances within {format_duration(START_SECONDS)}")
            time.sleep(POLL_SECONDS)
        if _got_instances(job):
            with suppress(OrchestratorError):  # if that lasts, the read after the end meets it too
                self._facts.followed = list(self._lines(clock_offset=job.created - self._created))
        while not (job := self._look()) or job.state not in FINAL_STATES:
            time.sleep(POLL_SECONDS)

    def _lines(self, clock_offset: float) -> Iterator[tuple[LogLine, float]]:
        look_at = 0.0
        for line in self._run.backend.logs(self._run.name, follow=True):
            if line:
                self._facts.log.append(line)
                yield line, time.time() + clock_offset
            elif time.monotonic() >= look_at:
                look_at = time.monotonic() + POLL_SECONDS
                self._look()

    def _look(self) -> Description | None:
        """None during a short outage."""
        try:
            job = self._facts.description = self._run.describe()
        except AwsError as error:
            if error.transient and time.time() - self._answered < _OUTAGE_SECONDS:
                return None
            raise
        self._answered = time.time()
        if job.phases and (phase := f"{job.phases[-1].name}: {job.phases[-1].message}") != self._phase:
            self._phase = phase
            self._progress(phase.removesuffix(": "), 0, None)
        return job


def collect(run: Run, facts: Facts, aws: Aws) -> None:
    job = facts.description
    if not job or not _has_trained(job):
        return
    with _noting(facts, "log"):
        facts.log = list(run.logs(events=True))
        # The nodes of a job that did not complete may never have signed off.
        lost_at = job.ended + LATEST_SECONDS if job.ended and job.state == "completed" else 0
        while len(facts.state.events(EndedEvent)) < len(NODES) and time.time() < lost_at:
            time.sleep(POLL_SECONDS)
            facts.log = list(run.logs(events=True))
    if job.state not in FINAL_STATES:
        return
    with tempfile.TemporaryDirectory(prefix="orchestrator-doctor-") as folder:
        with _noting(facts, "download"):
            run.download(folder)
        with _noting(facts, "checkpoint"):
            run.download(folder, checkpoint=True)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        facts.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    with _noting(facts, "store"):
        _read_store(run, facts)
    with suppress(OrchestratorError):
        reported = training.describe_job(aws, run.name).get("FinalMetricDataList", ())
        facts.metrics = {metric["MetricName"]: metric["Value"] for metric in reported}
    facts.collected = True


def _read_store(run: Run, facts: Facts) -> None:
    if facts.sagemaker_syncs and (store := run.backend.checkpoint_store(run.name)):
        facts.stored_at = run.backend.checkpoints(run.name)
        for name in (script.KEPT, script.REWRITTEN, script.DELETED, script.LINK, script.IGNORED):
            with suppress(FileNotFoundError), store.open(name) as stream:
                facts.stored[name] = stream.read()


def _got_instances(job: Description) -> bool:
    return _has_trained(job) or any(phase.name == "Downloading" for phase in job.phases)


def _has_trained(job: Description) -> bool:
    return any(phase.name == "Training" for phase in job.phases)


@contextmanager
def _noting(facts: Facts, part: str) -> Iterator[None]:
    try:
        yield
    except OrchestratorError as error:
        facts.errors[part] = str(error)
