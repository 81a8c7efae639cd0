"""The relaunch policy: what becomes of a run next. All of its rules are here, without I/O or a clock."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from orchestrator.backends.base import Description
from orchestrator.contract.durations import format_duration
from orchestrator.contract.relaunch import MAX_JOBS, RELAUNCH_REASONS
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.job.request.submission import Choice, RunPolicy
from orchestrator.runs.relaunch import spending
from orchestrator.runs.relaunch.endings import is_stopping, waiting_since
from orchestrator.runs.relaunch.manifest import Claim, End, Ending, Refusal, RunManifest

# A decider sends its create call within SEND_SECONDS of its claim, and the call times out well before the claim does.
SEND_SECONDS, CLAIM_SECONDS = 15, 90
SUBMIT_SECONDS = 900  # for `submit`, which retries, to create the first job or record why it could not
QUOTA_SECONDS = 86400  # how long to wait for quota, without `max_pending`
UNWATCHED_SECONDS = 7 * 86400  # after so long without a decider that can create it, a new job would be a surprise

_NO_CAPACITY = ("capacity", "max_wait")


@dataclass(frozen=True)
class Wait:
    """Do nothing now."""

    why: str = ""  # given while the run has no job


@dataclass(frozen=True)
class CreateJob:
    """Create the next job."""

    claim: Claim
    request: dict[str, Any]
    release_pool: str | None = None  # first end the warm pool of this job


@dataclass(frozen=True)
class StopJob:
    """Stop the latest job."""

    timed_out: bool = False  # it has waited for `max_pending`, which must be on record before it is stopped


Decision = Wait | CreateJob | StopJob | End


@dataclass(frozen=True)
class Queue:
    """The runs of its sweep that come before a run which has had no job.

    A run starts when fewer than `parallel` of those have not ended, and each of them has a job. As an end is for good,
    no more than `parallel` ever go on at once, without any lock. And only one run at a time asks for quota.
    """

    unended: int = 0
    has_waiting: bool = False
    moved: float = 0  # when one of them last got a job, or ended


NO_QUEUE = Queue()


def decide(manifest: RunManifest, live: Description | None, now: float, queue: Queue = NO_QUEUE) -> Decision:
    """Return what to do. `live` is the latest job unless it has ended, in which case the manifest has its verdict."""
    if live:
        return _while_a_job_lives(manifest, live, now)
    if manifest.claim and now < manifest.claim.time + CLAIM_SECONDS:
        return Wait("its next job is being created" if manifest.jobs else "its job is being created")
    if manifest.end:
        return manifest.end
    if manifest.claim and not (manifest.jobs or manifest.refusal or manifest.stop_requested or manifest.policy.sweep):
        # Its user may have seen an error and submitted again, so nobody else starts it.
        if now < manifest.claim.time + SUBMIT_SECONDS:
            return Wait("its job is being created")
        return _end_with_last_job(manifest, "its submit failed or was interrupted")
    decision = _between_jobs(manifest, now, queue)
    if manifest.stop_requested and not isinstance(decision, End):
        ending = manifest.last_ending
        return End("stopped", max(manifest.stop_requested, ending.time if ending else 0), "user")
    return decision


def _while_a_job_lives(manifest: RunManifest, job: Description, now: float) -> Wait | StopJob:
    if is_stopping(job):
        return Wait()
    if manifest.stop_requested or manifest.end:
        return StopJob()
    choice, since = manifest.policy.choices[manifest.jobs[-1].claim.choice], waiting_since(job)
    # Only SageMaker knows which waits count under a training plan.
    if choice.max_pending and since is not None and "TrainingPlanArn" not in choice.request["ResourceConfig"]:
        return StopJob(timed_out=True) if now - since >= choice.max_pending else Wait()
    return Wait()


def _between_jobs(manifest: RunManifest, now: float, queue: Queue) -> Wait | CreateJob | End:
    policy, ending, refusal = manifest.policy, manifest.last_ending, manifest.refusal
    if ending and (explanation := _why_not_relaunch(manifest, ending)) is not None:
        return _end_with_last_job(manifest, explanation)
    if policy.sweep and (queue.has_waiting or queue.unended >= policy.sweep.parallel):
        return Wait("it waits for its turn in the sweep")
    last_news = max(queue.moved, refusal.last if refusal else ending.time if ending else manifest.created)
    if now - last_news > UNWATCHED_SECONDS:
        return _end_with_last_job(manifest, f"no job could be started for {format_duration(now - last_news)}")

    number = _choice_after_last_job(manifest)
    if refusal:
        number = refusal.choice
        if not _is_worth_waiting(manifest, refusal, queue):
            if not _may_fall_back(policy, refusal):
                return _end_with_refusal(manifest, refusal)
            number += 1
        elif queue.moved <= refusal.last and now < refusal.last + min(60, max(5, (refusal.last - refusal.first) / 2)):
            return Wait(refusal.text)
    elif ending and (pause := _capacity_backoff(manifest, number)) and now < ending.time + pause:
        return Wait(f"the same instances are asked for again after {format_duration(pause)}")

    choice = policy.choices[number]
    limit = spending.time_limit(manifest, choice, now)
    if not spending.is_worth_a_job(limit, choice):
        if not limit.limited_by_budget:
            return _end_with_last_job(manifest, "too little is left of max_runtime")
        end = _end_with_last_job(manifest, "too little is left of budget")
        return replace(end, stop_reason="budget" if end.state == "stopped" else None, is_out_of_budget=True)
    limits = {**choice.request["StoppingCondition"], "MaxRuntimeInSeconds": limit.seconds}
    request = {**choice.request, "TrainingJobName": manifest.next_name, "StoppingCondition": limits}
    # Only a time limit says nothing against the instances. Any other pool would be reused, or billed beside the job.
    keeps_pool = ending and ending.reason == "max_runtime" and number == manifest.jobs[-1].claim.choice
    release = manifest.jobs[-1].name if ending and ending.pool_seconds and not keeps_pool else None
    return CreateJob(Claim(now, number, limit.limited_by_budget), request, release)


def _why_not_relaunch(manifest: RunManifest, ending: Ending) -> str | None:
    """Return None if the run may go on, and else why not, which is empty where that goes without saying."""
    policy = manifest.policy
    if ending.reason in (None, "user") or not policy.times:
        return ""
    if ending.reason not in RELAUNCH_REASONS:
        return "the cause is not known" if ending.reason == "unknown" else f"a new job cannot cure {ending.reason}"
    if ending.reason == "max_runtime" and manifest.jobs[-1].claim.limited_by_budget:
        # The limit was set at the on-demand price, so only spot's discount can have left any of the budget.
        is_spot = policy.choices[manifest.jobs[-1].claim.choice].request.get("EnableManagedSpotTraining")
        if not is_spot and "max_runtime" not in policy.when:
            return ""
    elif ending.reason not in policy.when:
        return f"{ending.reason} is not under relaunch.when"
    since_progress = takewhile(lambda job: not (job.ending and job.ending.made_progress), reversed(manifest.jobs[1:]))
    if (count := len(list(since_progress))) >= policy.times:
        jobs = "its new job" if count == 1 else f"{count} new jobs in a row"
        had_none = all(job.ending and job.ending.reason == "capacity" for job in manifest.jobs[-count:])
        return f"{jobs} {'got no capacity' if had_none else 'wrote no new checkpoint'}, and relaunch is {policy.times}"
    if len(manifest.jobs) >= MAX_JOBS:
        return f"a run has at most {MAX_JOBS} jobs"
    return None


def _choice_after_last_job(manifest: RunManifest) -> int:
    if not (ending := manifest.last_ending):
        return 0
    return min(manifest.jobs[-1].claim.choice + (ending.reason in _NO_CAPACITY), len(manifest.policy.choices) - 1)


def _capacity_backoff(manifest: RunManifest, choice: int) -> float:
    """Return the pause before the same instances are asked for again: none at first, then 15 minutes to 2 hours."""
    jobs = reversed(manifest.jobs)
    misses = len(
        list(takewhile(lambda job: job.claim.choice == choice and job.ending and job.ending.reason == "capacity", jobs))
    )
    return 0 if misses < 2 else min(7200, 900 * 2 ** (misses - 2))


def _is_worth_waiting(manifest: RunManifest, refusal: Refusal, queue: Queue) -> bool:
    if refusal.kind == "later":
        return refusal.last - refusal.first < UNWATCHED_SECONDS
    if refusal.kind == "quota-in-use" and queue.unended:  # its own sweep may be what uses the quota, for any time
        return True
    policy, waited = manifest.policy, refusal.last - max(queue.moved, refusal.quota_since or refusal.first)
    has_fallback = refusal.choice + 1 < len(policy.choices)
    may_pass = refusal.kind == "quota-in-use" or (refusal.kind == "capacity" and not has_fallback)
    return may_pass and policy.waits_after(refusal.kind) and waited < quota_wait(policy.choices[refusal.choice])


def quota_wait(choice: Choice) -> float:
    return choice.max_pending or QUOTA_SECONDS


def _may_fall_back(policy: RunPolicy, refusal: Refusal) -> bool:
    if refusal.choice + 1 == len(policy.choices):
        return False
    choices = policy.choices[refusal.choice : refusal.choice + 2]
    plan, next_plan = (choice.request["ResourceConfig"].get("TrainingPlanArn") for choice in choices)
    has_lost_its_plan = refusal.kind == "never" and plan not in (None, next_plan)  # as when that has expired
    return policy.waits_after("capacity" if has_lost_its_plan else refusal.kind)


def _end_with_last_job(manifest: RunManifest, explanation: str) -> End:
    if not (ending := manifest.last_ending):
        verdict = Verdict("launch-failed", f"the run never got a job, as {explanation}", advice="Submit it again.")
        return End("failed", manifest.refusal.last if manifest.refusal else manifest.created, verdict=verdict)
    stop_reason = {"capacity": "max_pending"}.get(ending.reason or "", ending.reason)
    if ending.reason == "max_runtime" and manifest.jobs[-1].claim.limited_by_budget:
        stop_reason = "budget"
    stop_reason = stop_reason if ending.state == "stopped" else None
    return End(ending.state, ending.time, stop_reason, ending.verdict, explanation, stop_reason == "budget")


def _end_with_refusal(manifest: RunManifest, refusal: Refusal) -> End:
    cause = {"quota-in-use": "quota", "quota-too-low": "quota", "capacity": "capacity"}.get(
        refusal.kind, "launch-failed"
    )
    tried = f" for {format_duration(refusal.last - refusal.first)}" if refusal.last > refusal.first else ""
    summary = shorten(f"a job of the run was refused{tried}: {refusal.text}", 560)
    has_checkpoint = any(job.ending and job.ending.checkpoint for job in manifest.jobs)
    advice = f"Remove the cause, and {'go on with `orchestrator resume RUN`' if has_checkpoint else 'submit it again'}."
    return End("failed", refusal.last, verdict=Verdict(cause, summary, advice=advice))
