"""Follows the doctor's job, and then collects what it left. What cannot be had is noted, and the rest goes on."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.aws import training
from orchestrator.aws.clients import Aws
from orchestrator.backends.base import FINAL_STATES, Description, LogLine
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.contract.state.payloads import EndedEvent
from orchestrator.doctor.checks.logs import LATEST_SECONDS
from orchestrator.doctor.facts import NODES, Facts
from orchestrator.doctor.source import script
from orchestrator.runs.following import follow_run
from orchestrator.runs.run import Run

POLL_SECONDS = 2.0
START_SECONDS = 1800.0  # a job may wait days for GPUs
_OUTAGE_SECONDS = 120.0


class JobObserver:
    """Follows the doctor's job into its facts, and reports its phases. Make it as soon as the job has been created."""

    def __init__(self, run: Run, facts: Facts, progress: Progress) -> None:
        self._run, self._facts, self._progress = run, facts, progress
        self._created = time.time()
        self._phase = ""

    def until_ended(self) -> None:
        """Follow the job to its end. Raise OrchestratorError if it cannot be seen, or gets no instances."""
        for update in self._follow(read_log=False):
            if isinstance(update, Description) and (_got_instances(update) or update.state in FINAL_STATES):
                break
            if time.time() - self._created > START_SECONDS:
                raise OrchestratorError(f"it got no instances within {format_duration(START_SECONDS)}")
        if (job := self._facts.description) and _got_instances(job):
            with suppress(OrchestratorError):  # if that lasts, the read after the end meets it too
                self._facts.followed = list(self._lines(clock_offset=job.created - self._created))
        for _ in self._follow(read_log=False):  # the log may have ended before the job
            pass

    def _lines(self, clock_offset: float) -> Iterator[tuple[LogLine, float]]:
        for update in self._follow(read_log=True):
            if isinstance(update, LogLine):
                self._facts.log.append(update)
                yield update, time.time() + clock_offset

    def _follow(self, *, read_log: bool) -> Iterator[Description | LogLine | None]:
        for update in follow_run(
            self._run.jobs,
            self._facts.description,
            read_log=read_log,
            poll_seconds=POLL_SECONDS,
            outage_seconds=_OUTAGE_SECONDS,
        ):
            if isinstance(update, Description):
                self._facts.description = update
                self._report_phase(update)
            yield update

    def _report_phase(self, job: Description) -> None:
        if job.phases and (phase := f"{job.phases[-1].name}: {job.phases[-1].message}") != self._phase:
            self._phase = phase
            self._progress(phase.removesuffix(": "), 0, None)


def collect(run: Run, facts: Facts, aws: Aws) -> None:
    """Add the job's log, results, checkpoint store and metrics to the facts."""
    job = facts.description
    if not job or not _has_trained(job):
        return
    with _recording_error(facts, "log"):
        facts.log = list(run.logs(events=True))
        # The nodes of a job that did not complete may never have signed off.
        lost_at = job.ended + LATEST_SECONDS if job.ended and job.state == "completed" else 0
        while len(facts.state.events(EndedEvent)) < len(NODES) and time.time() < lost_at:
            time.sleep(POLL_SECONDS)
            facts.log = list(run.logs(events=True))
    if job.state not in FINAL_STATES:
        return
    with tempfile.TemporaryDirectory(prefix="orchestrator-doctor-") as folder:
        with _recording_error(facts, "download"):
            run.download(folder)
        with _recording_error(facts, "checkpoint"):
            run.download(folder, checkpoint=True)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        facts.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    with _recording_error(facts, "store"):
        _read_store(run, facts)
    with suppress(OrchestratorError):
        reported = training.describe_job(aws, run.jobs.latest).get("FinalMetricDataList", ())
        facts.metrics = {metric["MetricName"]: metric["Value"] for metric in reported}
    facts.collected = True


def _read_store(run: Run, facts: Facts) -> None:
    if facts.sagemaker_syncs and (store := run.jobs.checkpoint_store()):
        facts.stored_at = run.jobs.checkpoints()
        for name in (script.KEPT, script.REWRITTEN, script.DELETED, script.LINK, script.IGNORED):
            with suppress(FileNotFoundError), store.open(name) as stream:
                facts.stored[name] = stream.read()


def _got_instances(job: Description) -> bool:
    return _has_trained(job) or any(phase.name == "Downloading" for phase in job.phases)


def _has_trained(job: Description) -> bool:
    return any(phase.name == "Training" for phase in job.phases)


@contextmanager
def _recording_error(facts: Facts, part: str) -> Iterator[None]:
    try:
        yield
    except OrchestratorError as error:
        facts.errors[part] = str(error)
