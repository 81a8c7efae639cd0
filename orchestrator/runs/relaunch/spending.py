"""What a run has spent of its budget and its time, what is left for the next job, and the most that it can cost."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from orchestrator.backends.base import Description
from orchestrator.contract.layout import STOP_GRACE_SECONDS
from orchestrator.contract.relaunch import MAX_JOBS
from orchestrator.job.request.fleets import Fleet, fleet_choices, fleet_of
from orchestrator.job.request.submission import Choice, RunPolicy
from orchestrator.runs.relaunch.endings import seconds_on_instances
from orchestrator.runs.relaunch.manifest import Ending, RunManifest

# Billed after a job's time limit: the grace that its script gets, and an allowance for uploading its model.
ENDING_SECONDS = STOP_GRACE_SECONDS + 180


class TimeLimit(NamedTuple):
    """The next job's MaxRuntimeInSeconds."""

    seconds: int
    limited_by_budget: bool


def time_limit(manifest: RunManifest, choice: Choice, now: float) -> TimeLimit:
    """Return the least of what is left of `max_runtime`, and what the rest of the budget buys at the dearest price."""
    policy, seconds = manifest.policy, float(max_runtime(choice))
    if not runtime_is_per_job(policy):
        seconds -= sum(ending.seconds + idle for ending, idle in _endings(manifest, now))
    affordable = math.inf
    if policy.budget:
        price, spent = dearest_price(choice, manifest.prices), dollars_spent(manifest, None, now)
        bought = (policy.budget - spent) / price * 3600 if price and spent is not None else 0
        affordable = bought - _seconds_after_the_limit(choice)
    return TimeLimit(math.floor(min(seconds, affordable)), affordable < seconds)


def is_worth_a_job(limit: TimeLimit, choice: Choice) -> bool:
    """Return False for a limit in which a job would do little but start."""
    return limit.seconds >= max(1, min(300, max_runtime(choice) // 10))


def dollars_spent(manifest: RunManifest, live: Description | None, now: float) -> float | None:
    """Return the cost so far, or None if a price is not known. A spot job's discount is known only once it ends."""
    costs = [(ending.dollars_per_hour, ending.billed_seconds + idle) for ending, idle in _endings(manifest, now)]
    costs += [(job_price(live, manifest.prices), seconds_on_instances(live, now))] if live else []
    if any(price is None and seconds for price, seconds in costs):
        return None
    return sum((price or 0) * seconds / 3600 for price, seconds in costs)


def most_dollars(policy: RunPolicy, prices: Mapping[str, float]) -> float | None:
    """Return the most that the run's instances can cost, or None if a price is not known."""
    hourly = [price for choice in policy.choices if (price := dearest_price(choice, prices))]
    if len(hourly) < len(policy.choices):
        return None
    seconds = max(map(max_runtime, policy.choices)) + max(map(_seconds_after_the_limit, policy.choices))
    jobs = MAX_JOBS if runtime_is_per_job(policy) else 1
    return min(max(hourly) * seconds / 3600 * jobs, policy.budget or math.inf)


def instance_types(policy: RunPolicy) -> list[str]:
    fleets = (fleet for choice in policy.choices for fleet in fleet_choices(choice.request["ResourceConfig"]))
    return list(dict.fromkeys(instance for fleet in fleets for instance in fleet))


def job_price(job: Description, prices: Mapping[str, float]) -> float | None:
    return _price(fleet_of(job.request.get("ResourceConfig", {})), prices)


def dearest_price(choice: Choice, prices: Mapping[str, float]) -> float | None:
    """Return the dollars per hour of the dearest instances that the request may get."""
    known = [_price(fleet, prices) for fleet in fleet_choices(choice.request["ResourceConfig"])]
    return None if None in known else max(filter(None, known))


def max_runtime(choice: Choice) -> int:
    return int(choice.request["StoppingCondition"]["MaxRuntimeInSeconds"])


def runtime_is_per_job(policy: RunPolicy) -> bool:
    return policy.times > 0 and "max_runtime" in policy.when


def _seconds_after_the_limit(choice: Choice) -> int:
    return ENDING_SECONDS + int(choice.request["ResourceConfig"].get("KeepAlivePeriodInSeconds", 0))


def _endings(manifest: RunManifest, now: float) -> Iterator[tuple[Ending, float]]:
    """Yield each ended job, and how long its warm pool may have been idle before the next job took or released it."""
    next_starts = [*(job.claim.time for job in manifest.jobs[1:]), now]
    for job, next_start in zip(manifest.jobs, next_starts, strict=False):
        if job.ending:
            yield job.ending, max(0, min(job.ending.pool_seconds, next_start - job.ending.time))


def _price(fleet: Fleet, prices: Mapping[str, float]) -> float | None:
    return (
        sum(prices[name] * count for name, count in fleet.items()) if fleet and fleet.keys() <= prices.keys() else None
    )
