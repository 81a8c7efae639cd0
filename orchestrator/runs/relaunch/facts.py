"""Finds out what a decision needs beyond the manifest: the latest job's state, its verdict and its checkpoint."""

import hashlib
import time
from dataclasses import replace
from typing import NamedTuple

from orchestrator.backends.base import FINAL_STATES, Backend, Description, RunControl
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError
from orchestrator.contract.layout import STATE_FOLDER
from orchestrator.contract.relaunch import NONCE_VARIABLE, RELAUNCH_REASONS, sweep_run_name, variable_of
from orchestrator.contract.state.payloads import VerdictEvent, parse_event
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.runs.checkpoints.stored import StoreContents
from orchestrator.runs.relaunch import notifications
from orchestrator.runs.relaunch.decision import CLAIM_SECONDS, NO_QUEUE, Queue
from orchestrator.runs.relaunch.endings import has_had_instances, is_stopping, reason_of, seconds_on_instances
from orchestrator.runs.relaunch.manifest import Claim, Ending, JobRecord, Refusal, RunManifest
from orchestrator.runs.relaunch.spending import job_price

_VISIBLE_WITHIN_SECONDS = 600  # after that, a job that cannot be described has been deleted
_SEARCHED_SECONDS = 3600  # of the log: from a job's start for its `loaded` event, and from its end for its verdict
_ADVICE = {
    "capacity": "List more types under `instance`, or add a `relaunch.fallback`, and submit or resume again.",
    "internal-error": "SageMaker gives no cause. Go on with `orchestrator resume RUN`, or submit the job again.",
}


class Facts(NamedTuple):
    """A manifest that has been brought up to date, and the run's latest job unless that has ended."""

    manifest: RunManifest
    live: Description | None
    queue: Queue = NO_QUEUE


class FactFinder:
    """Reads a run's jobs, log and checkpoint store, and changes nothing. It remembers what it read of ended jobs."""

    def __init__(self, backend: Backend, control: RunControl, sweep_ends: dict[str, float] | None = None) -> None:
        self._sweep_ends = {} if sweep_ends is None else sweep_ends  # by run; the finders of one sweep share it
        self._backend = backend
        self._control = control
        self._ended: dict[str, Description] = {}
        self._endings: dict[tuple[str, float | None], Ending] = {}

    def update(self, manifest: RunManifest) -> Facts:
        # Whoever created the next job may have died before saying so.
        if (claim := manifest.claim) and (job := self.describe(manifest.next_name)):
            if variable_of(job.request, NONCE_VARIABLE) == manifest.nonce:
                manifest = with_job_created(manifest, claim, time.time())
            else:
                text = f"a job named {job.name} exists already, and is not this run's"
                return Facts(
                    replace(manifest, claim=None, refusal=Refusal("never", text, claim.choice, claim.time, claim.time)),
                    None,
                )
        if not manifest.jobs or manifest.last_ending:
            return Facts(manifest, None, self._queue(manifest))
        record, began = manifest.jobs[-1], time.time()
        job = self.describe(record.name) or stand_in_for(manifest, record, time.time())
        if job.state not in FINAL_STATES:
            # The stop never reached it, so one that comes now is a person's.
            is_void = record.timed_out and began - record.timed_out > CLAIM_SECONDS and not is_stopping(job)
            return Facts(manifest.with_last_job(timed_out=None) if is_void else manifest, job)
        # Another decider may have recorded its stop since the manifest was read, and then this is asked again.
        if (key := (record.name, record.timed_out)) not in self._endings:
            self._endings[key] = self._ending(manifest, job)
        return Facts(manifest.with_last_job(ending=self._endings[key]), None)

    def describe(self, name: str) -> Description | None:
        """Describe a job, or return None if the backend does not know it."""
        if name in self._ended:
            return self._ended[name]
        try:
            job = self._backend.describe(name)
        except NoSuchRunError:
            return None
        if job.state in FINAL_STATES:
            self._ended[name] = job
        return job

    def _queue(self, manifest: RunManifest) -> Queue:
        """Read the runs before this one, nearest first, until it is clear that this one must wait."""
        if not (sweep := manifest.policy.sweep) or manifest.jobs or manifest.end or manifest.stop_requested:
            return NO_QUEUE
        unended, moved = 0, 0.0
        for name in (sweep_run_name(sweep.name, number) for number in range(sweep.number - 1, 0, -1)):
            if name not in self._sweep_ends:
                found = self._backend.control(manifest.location_of(name)).read()
                if not (other := found and RunManifest.from_json(found[0])) or other.end:  # `rm` takes only ended runs
                    self._sweep_ends[name] = other.end.time if other and other.end else 0
                else:
                    unended, is_waiting = unended + 1, not other.jobs or bool(other.last_ending)
                    if is_waiting or unended >= sweep.parallel:
                        return Queue(unended, is_waiting)
                    moved = max(moved, other.jobs[-1].claim.time)
            moved = max(moved, self._sweep_ends.get(name, 0))
        return Queue(unended, False, moved)

    def _ending(self, manifest: RunManifest, job: Description) -> Ending:
        ended, has_run = job.ended or time.time(), has_had_instances(job)
        verdict = None
        if job.state == "failed":
            verdict = Verdict.from_failure_text(job.failure_reason or "")
            # A node that lost the leader knows less than the leader did, and SageMaker's own reasons say still less.
            # But a ClientError, such as a lack of memory, is why the node was lost.
            is_clients = (job.failure_reason or "").startswith("ClientError")
            if has_run and not is_clients and (not verdict or verdict.cause == "node-lost"):
                verdict = self._logged_verdict(job, ended) or verdict
        reason = reason_of(job, verdict, manifest.jobs[-1].timed_out)
        if job.state == "failed" and not verdict:
            summary = shorten(job.failure_reason or "the job failed, and no reason was recorded", 600)
            cause = reason if reason in ("capacity", "node-lost", "gpu-fault") else "unknown"
            verdict = Verdict(cause, summary, advice=_ADVICE.get(reason or "", ""))

        before = next((one.ending.checkpoint for one in manifest.jobs[-2:-1] if one.ending), "")
        may_go_on = has_run and reason in (*RELAUNCH_REASONS, "user")
        checkpoint, saved = self._newest_checkpoint(manifest, job) if may_go_on else (before, 0.0)
        is_new = checkpoint != before and saved >= int(job.created)  # S3's times are whole seconds
        seconds = seconds_on_instances(job, ended)
        return Ending(
            job.state,
            ended,
            reason,
            verdict and replace(verdict, evidence=[]),
            seconds,
            billed_seconds=seconds if job.billable_seconds is None else job.billable_seconds,
            dollars_per_hour=job_price(job, manifest.prices),
            pool_seconds=job.request.get("ResourceConfig", {}).get("KeepAlivePeriodInSeconds", 0) * has_run,
            checkpoint=checkpoint,
            made_progress=is_new and reason in RELAUNCH_REASONS and not self._ignored_its_checkpoint(job),
        )

    def _logged_verdict(self, job: Description, ended: float) -> Verdict | None:
        """Return the verdict with which the agent gave up, since SageMaker last started the job's containers."""
        start = max([ended - _SEARCHED_SECONDS, *(phase.start for phase in job.phases if phase.name == "Downloading")])
        events = map(parse_event, self._control.events(job, ["verdict"], start, ended + _SEARCHED_SECONDS))
        final = [event.verdict for event in events if isinstance(event, VerdictEvent) and not event.restart]
        known = (verdict for verdict in final if verdict and verdict.cause != "unknown")
        return min(known, key=lambda verdict: verdict.cause == "node-lost", default=None)

    def _newest_checkpoint(self, manifest: RunManifest, job: Description) -> tuple[str, float]:
        """Return what identifies the newest checkpoint that has all its files in the store, and when the last came."""
        try:
            if not (store := self._backend.checkpoint_store(job.name)):
                return "", 0
            contents, arrivals = StoreContents.of(store), self._backend.checkpoints(job.name)
            for commit in contents.commits:  # SageMaker's sync may have uploaded the record of one, and no more
                keys = [contents.listed_key(name, file) for name, file in commit.own_files.items() if not file.link]
                if keys and all(keys):
                    files = sorted((name, file.size, file.fingerprint) for name, file in commit.own_files.items())
                    identity = hashlib.sha256(repr(files).encode()).hexdigest()[:16]
                    return identity, max(arrivals.get(key or "", 0) for key in keys)
            if not manifest.policy.commits_saves:
                saved = max((at for name, at in arrivals.items() if not name.startswith(STATE_FOLDER)), default=0)
                return str(saved or ""), saved
        except OrchestratorError as error:
            if error.transient:
                raise
        return "", 0

    def _ignored_its_checkpoint(self, job: Description) -> bool:
        start = next((phase.start for phase in job.phases if phase.name == "Training"), job.created)
        events = self._control.events(job, ["loaded"], start, start + _SEARCHED_SECONDS)
        return bool(events) and not any(event.data.get("read") for event in events)


def with_job_created(manifest: RunManifest, claim: Claim, now: float) -> RunManifest:
    """Record that the next job exists."""
    jobs = [*manifest.jobs, JobRecord(manifest.next_name, claim)]
    return notifications.with_relaunch(replace(manifest, jobs=jobs, claim=None, refusal=None), now)


def stand_in_for(manifest: RunManifest, record: JobRecord, now: float) -> Description:
    """Describe a job that the backend does not know, because it is too new or has been deleted."""
    job = Description(
        record.name, "pending", record.claim.time, request=manifest.policy.choices[record.claim.choice].request
    )
    if ending := record.ending:
        times = {"training_seconds": ending.seconds, "billable_seconds": ending.billed_seconds}
        return replace(job, state=ending.state, ended=ending.time, **times)  # type: ignore[arg-type]
    if now - record.claim.time > _VISIBLE_WITHIN_SECONDS or not manifest.region:
        return replace(job, state="failed", ended=now, failure_reason=f"the job {record.name} has been deleted")
    return job
