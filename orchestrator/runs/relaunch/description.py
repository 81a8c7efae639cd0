"""One description of a run, from its manifest and its jobs' descriptions. No I/O and no clock."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.backends.base import Description, Phase, State
from orchestrator.job.request.fleets import fleet_of
from orchestrator.job.request.submission import checkpoint_prefix
from orchestrator.runs.relaunch.decision import CreateJob, Decision
from orchestrator.runs.relaunch.endings import REASONS, RELAUNCHING, has_had_instances
from orchestrator.runs.relaunch.manifest import End, RunManifest


def describe_run(
    manifest: RunManifest, jobs: Sequence[Description], decision: Decision, notes: Sequence[str]
) -> Description:
    """Return the latest job's description, with the run's name, state, phases and jobs."""
    is_between_jobs = not manifest.jobs or bool(manifest.last_ending)
    phases = [Phase("Pending", manifest.created)] if not jobs or jobs[0].created > manifest.created + 10 else []
    for number, (record, job) in enumerate(zip(manifest.jobs, jobs, strict=True), 1):
        phases += job.phases
        if (ending := record.ending) and (number < len(jobs) or not _ends_with_last_job(manifest, decision)):
            phases.append(Phase(RELAUNCHING, ending.time, f"Job {number} {REASONS.get(ending.reason or '', 'ended')}"))
    if is_between_jobs and manifest.refusal and not isinstance(decision, End):
        phases.append(Phase("Pending", manifest.refusal.first, _waiting_text(manifest)))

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


def is_overdue(manifest: RunManifest, decision: Decision, now: float) -> bool:
    """Return whether a job has been due for longer than the supervisor function's timer would take."""
    ending, refusal = manifest.last_ending, manifest.refusal
    last_news = refusal.last if refusal else ending.time if ending else manifest.created
    return isinstance(decision, CreateJob) and now - last_news > (360 if manifest.region else 5)


def _ends_with_last_job(manifest: RunManifest, decision: Decision) -> bool:
    ending = manifest.last_ending
    return (
        isinstance(decision, End)
        and ending is not None
        and (decision.state, decision.time) == (ending.state, ending.time)
    )


def _waiting_text(manifest: RunManifest) -> str:
    assert manifest.refusal
    if manifest.refusal.kind == "quota-in-use":  # AWS's own text has numbers, each change of which would be printed
        return "Waiting for quota that other jobs are using"
    return f"The job was refused, and is tried again: {manifest.refusal.text}"


def _before_any_job(manifest: RunManifest) -> Description:
    request = manifest.policy.choices[manifest.refusal.choice if manifest.refusal else 0].request
    fleet = fleet_of(request["ResourceConfig"])
    description = Description(manifest.run, "pending", manifest.created, nodes=sum(fleet.values()), request=request)
    return replace(description, instance=" + ".join(fleet), checkpoint_location=checkpoint_prefix(request))


def _undelivered(manifest: RunManifest) -> dict[str, str]:
    return manifest.undelivered | {message.target: message.error for message in manifest.outbox if message.error}
