"""One description of a run, from its manifest and its jobs' descriptions. No I/O and no clock."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.backends.base import Description, Phase, State
from orchestrator.contract.durations import format_duration
from orchestrator.job.request.fleets import fleet_of
from orchestrator.job.request.submission import checkpoint_prefix
from orchestrator.runs.relaunch.decision import CreateJob, Decision, Queue, Wait, quota_wait
from orchestrator.runs.relaunch.endings import REASONS, RELAUNCHING, has_had_instances
from orchestrator.runs.relaunch.manifest import End, Refusal, RunManifest

_PROMPT_SECONDS = 10


def describe_run(
    manifest: RunManifest, jobs: Sequence[Description], decision: Decision, notes: Sequence[str]
) -> Description:
    """Return the latest job's description, with the run's name, state, phases and jobs."""
    is_between_jobs = not manifest.jobs or bool(manifest.last_ending)
    phases = [Phase("Pending", manifest.created)] if not jobs or jobs[0].created > manifest.created + 10 else []
    for number, (record, job) in enumerate(zip(manifest.jobs, jobs, strict=True), 1):
        phases += job.phases
        goes_on = number < len(jobs) or not (manifest.stop_requested or _ends_with_last_job(manifest, decision))
        if (ending := record.ending) and goes_on:
            phases.append(Phase(RELAUNCHING, ending.time, f"Job {number} {REASONS.get(ending.reason or '', 'ended')}"))
    if is_between_jobs and manifest.refusal and not isinstance(decision, End):
        phases.append(Phase("Pending", manifest.refusal.first, _waiting_text(manifest, manifest.refusal)))
    elif manifest.policy.sweep and not jobs and not isinstance(decision, End):
        phases = [Phase("Queued", manifest.created, f"Waiting for its turn in the sweep {manifest.policy.sweep.name}")]
    elif manifest.last_ending and isinstance(decision, Wait) and not manifest.claim:
        phases.append(Phase("Pending", manifest.last_ending.time, f"There was no capacity, and {decision.why}"))

    run = jobs[-1] if jobs else _before_any_job(manifest)
    state: State = "running" if any(map(has_had_instances, jobs)) else "pending"
    explained = [
        replace(job, reason=record.ending.reason if record.ending else None)
        for record, job in zip(manifest.jobs, jobs, strict=True)
    ]
    warnings = [*(run.warnings if isinstance(decision, End) or not is_between_jobs else ()), *notes]
    warnings += [
        f"a notification to {target} was not delivered: {why}" for target, why in _undelivered(manifest).items()
    ]
    run = replace(run, name=manifest.run, created=manifest.created, phases=phases, jobs=explained, warnings=warnings)
    if not isinstance(decision, End):
        return replace(run, state=state, ended=None, failure_reason=None, stop_reason=None)
    failure_reason = run.failure_reason if decision.state == "failed" else None
    if decision.verdict and not _ends_with_last_job(manifest, decision):
        failure_reason = decision.verdict.failure_text()
    return replace(
        run,
        state=decision.state,
        ended=decision.time,
        failure_reason=failure_reason,
        stop_reason=decision.stop_reason,
        warnings=[*warnings, *([f"not relaunched: {decision.explanation}"] if decision.explanation else [])],
    )


def what_is_overdue(manifest: RunManifest, decision: Decision, now: float, queue: Queue) -> str | None:
    """Return what a decider should have done by now, if anything."""
    if isinstance(decision, CreateJob):
        # A refused job is tried again on the supervisor's timer, and the end of a job calls it at once.
        since = max(queue.moved, manifest.created) if manifest.policy.sweep else now
        since = manifest.last_ending.time if manifest.last_ending else since
        since = manifest.refusal.last + 330 if manifest.refusal else since
        return "its next job is due, and has not been started" if now - since > _PROMPT_SECONDS else None
    is_unsent = any(not message.tried for message in manifest.outbox) or (manifest.policy.notify and not manifest.end)
    if isinstance(decision, End) and is_unsent and now - decision.time > 3 * _PROMPT_SECONDS:
        return "its end has not been notified"
    return None


def _ends_with_last_job(manifest: RunManifest, decision: Decision) -> bool:
    ending = manifest.last_ending
    return (
        isinstance(decision, End)
        and ending is not None
        and (decision.state, decision.time) == (ending.state, ending.time)
    )


def _waiting_text(manifest: RunManifest, refusal: Refusal) -> str:
    if refusal.kind == "quota-in-use":  # AWS's own text has numbers, each change of which would be printed
        name = match[0] if (match := re.search(r"'[^']+'", refusal.text)) else "that it needs"
        limit = format_duration(quota_wait(manifest.policy.choices[refusal.choice]))
        limit += " after the sweep's earlier runs" if manifest.policy.sweep and not manifest.jobs else ""
        return f"Waiting for up to {limit}, as other jobs are using the quota {name}"
    return f"The job was refused, and is tried again: {refusal.text}"


def _before_any_job(manifest: RunManifest) -> Description:
    request = manifest.policy.choices[manifest.refusal.choice if manifest.refusal else 0].request
    fleet = fleet_of(request["ResourceConfig"])
    description = Description(manifest.run, "pending", manifest.created, nodes=sum(fleet.values()), request=request)
    return replace(description, instance=" + ".join(fleet), checkpoint_location=checkpoint_prefix(request))


def _undelivered(manifest: RunManifest) -> dict[str, str]:
    return manifest.undelivered | {message.target: message.error for message in manifest.outbox if message.error}
