"""Carries out the relaunch policy for one run.

Any number of deciders may run at once, and each may die between any two calls. Three rules make that safe. A decider
writes the manifest only if nobody else has since it read it. It writes what it is about to do before it does it. And a
job's name derives from its place in the run, so the backend refuses a second job for that place.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from orchestrator.backends.base import Backend, RunControl
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError
from orchestrator.runs.relaunch import notifications
from orchestrator.runs.relaunch.decision import (
    CLAIM_SECONDS,
    SEND_SECONDS,
    CreateJob,
    Decision,
    StopJob,
    Wait,
    decide,
)
from orchestrator.runs.relaunch.facts import FactFinder, Facts, with_job_created
from orchestrator.runs.relaunch.manifest import Claim, End, Refusal, RunManifest
from orchestrator.runs.relaunch.outbox import Outbox
from orchestrator.runs.relaunch.stored import read_manifest, update_manifest

_ROUNDS = 20  # in one step; each but the last has changed the manifest, or lost to a decider that did
_OLDEST_ALERT_SECONDS = 3600


class Decider:
    """Gathers the facts about a run, asks `decide`, and acts. The log is searched at most every `log_seconds`."""

    def __init__(
        self, backend: Backend, control: RunControl, log_seconds: float = 60, sweep_ends: dict[str, float] | None = None
    ) -> None:
        self.facts = FactFinder(backend, control, sweep_ends)
        self.has_had_job = False  # as of the last step, as is the name of the run's sweep
        self.sweep: str | None = None
        self.outbox = Outbox(control)
        self._backend = backend
        self._control = control
        self._log_seconds = log_seconds
        self._search_log_at = -math.inf

    def step(self) -> Decision:
        """Do all that is due now, and return the last decision. Notifications come last, so none can delay a job."""
        manifest, decision = self._act()
        self.has_had_job, self.sweep = bool(manifest.jobs), place.name if (place := manifest.policy.sweep) else None
        self.outbox.send(manifest)
        if isinstance(decision, End) and not read_manifest(self._control).manifest.outbox:
            with suppress(OrchestratorError):  # it only saves the timer a read
                self._control.mark_done()
        return decision

    def request_stop(self) -> RunManifest:
        """Record that the run is to end, after which no decider claims a job for it."""
        now = time.time()
        return update_manifest(
            self._control, lambda old: old if old.end or old.stop_requested else replace(old, stop_requested=now)
        )

    def stop(self) -> None:
        """End the run for good. On return, its latest job has been told to stop, and no decider is creating another."""
        self.request_stop()
        deadline = time.monotonic() + 2 * CLAIM_SECONDS
        while time.monotonic() < deadline:
            with suppress(NoSuchRunError):  # the job is too new to be found
                _, decision = self._act()
                if not (isinstance(decision, Wait) and decision.why):
                    return
            time.sleep(1)
        raise OrchestratorError("a job of the run may be starting; no other will, but run `stop` again to end that one")

    def record_creation(self, name: str, claim: Claim, error: OrchestratorError | None) -> None:
        """Record what came of a create call. If that is not known, the claim stays, and a later step finds out."""
        if not error or error.refusal:
            update_manifest(self._control, partial(_after_creating, name, claim, error, time.time()))

    def _act(self) -> tuple[RunManifest, Decision]:
        for _ in range(_ROUNDS):
            stored, version = read_manifest(self._control)
            began = time.time()
            manifest, live, queue = facts = self.facts.update(stored)
            manifest = self._with_alerts(facts, has_just_ended=bool(manifest.last_ending and not stored.last_ending))
            decision = decide(manifest, live, now := time.time(), queue)
            if isinstance(decision, CreateJob):
                self._create(manifest, version, decision)
                continue
            if isinstance(decision, End) and not manifest.end:
                manifest = notifications.with_end(manifest, decision, now)
            elif isinstance(decision, StopJob) and decision.timed_out:
                manifest = manifest.with_last_job(timed_out=now)
            if manifest != stored and not self._control.write(manifest.to_json(), version):
                continue
            if decision == StopJob(timed_out=True):
                if time.time() - began > SEND_SECONDS:  # the job may have got its instances since it was described
                    continue
                self._control.stop_waiting_job(manifest.jobs[-1].name)
            elif isinstance(decision, StopJob):
                self._backend.stop(manifest.jobs[-1].name)
            return manifest, decision
        return manifest, Wait("other deciders are at work")

    def _create(self, manifest: RunManifest, version: str, decision: CreateJob) -> None:
        """Claim the next job and create it. The next round sees how far that got."""
        claim, error = decision.claim, None
        try:
            if decision.release_pool:
                self._control.release_pool(decision.release_pool)
        except OrchestratorError as refusal:
            self._control.write(_with_refusal(manifest, claim, refusal, time.time()).to_json(), version)
            return
        # Decided again from the start if that took long, so that the limits are right and the claim is fresh.
        if time.time() - claim.time > SEND_SECONDS / 2:
            return
        if not self._control.write(replace(manifest, claim=claim).to_json(), version):
            return
        if time.time() - claim.time > SEND_SECONDS:  # a `stop` that waits for the claim would no longer cover the call
            return
        try:
            self._control.create_job(decision.request)
        except OrchestratorError as raised:
            error = raised
        self.record_creation(manifest.next_name, claim, error)

    def _with_alerts(self, facts: Facts, *, has_just_ended: bool) -> RunManifest:
        (manifest, live, queue), now = facts, time.time()
        if not notifications.may_alert(manifest, now):
            return manifest
        job = live or (self.facts.describe(manifest.jobs[-1].name) if has_just_ended else None)
        if not job:  # a sweep's runs are expected to wait for each other
            return manifest if queue.unended else notifications.with_wait_alert(manifest, now)
        if job.state == "pending" or (live and now < self._search_log_at):
            return manifest
        self._search_log_at = now + self._log_seconds
        start = max(job.created, manifest.alerted_through, now - _OLDEST_ALERT_SECONDS)
        events = self._control.events(job, notifications.ALERT_KINDS, start, now)
        return notifications.with_alert(manifest, live, events, now)


def _after_creating(
    name: str, claim: Claim, error: OrchestratorError | None, now: float, manifest: RunManifest
) -> RunManifest:
    if manifest.next_name != name:  # another decider has found the job
        return manifest
    if not error:
        return with_job_created(manifest, claim, now)
    return replace(_with_refusal(manifest, claim, error, now), claim=None) if manifest.claim == claim else manifest


def _with_refusal(manifest: RunManifest, claim: Claim, error: OrchestratorError, now: float) -> RunManifest:
    before, kind = manifest.refusal, error.refusal or "later"
    before = before if before and before.choice == claim.choice else Refusal(kind, "", claim.choice, now, now)
    quota_since = before.quota_since or (None if kind == "later" else now)
    return replace(manifest, refusal=Refusal(kind, str(error), claim.choice, before.first, now, quota_since))
