"""Useful and lost time, and what each cost."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from orchestrator.backends.base import FINAL_STATES, Description
from orchestrator.runs.report.timeline import ACTIVITIES, TimelineSpan
from orchestrator.runs.status import jobs_of


@dataclass(frozen=True)
class AccountEntry:
    """The time and the cost of one activity."""

    activity: str
    worth: str
    seconds: float  # the mean over nodes, so that the entries add up to the run's length
    dollars: float | None


@dataclass(frozen=True)
class Account:
    """A run's time and cost, by activity. Each activity's worth is `useful`, `overhead` or `lost`."""

    entries: list[AccountEntry]
    dollars: float | None  # for the instances alone, at list price
    spot_savings: float | None  # as a share of the on-demand cost
    spot_dollars_saved: float | None
    is_upper_bound: bool  # spot's discount is known only once the job has ended

    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self.entries)

    def seconds_of(self, worth: str) -> float:
        return sum(entry.seconds for entry in self.entries if entry.worth == worth)

    def share_of(self, worth: str) -> float:
        return self.seconds_of(worth) / self.seconds if self.seconds else 0.0

    def dollars_of(self, worth: str) -> float | None:
        dollars = (entry.dollars or 0 for entry in self.entries if entry.worth == worth)
        return None if self.dollars is None else sum(dollars)


def account_of(
    description: Description, timeline: dict[str, list[TimelineSpan]], price_of: Callable[[Description], float | None]
) -> Account:
    """Add up the timeline by activity, and share each job's cost out over its billed time. Prices are per hour."""
    spans = [span for of_node in timeline.values() for span in of_node]
    seconds, dollars = defaultdict[str, float](float), defaultdict[str, float](float)
    for span in spans:
        seconds[span.activity] += (span.end - span.start) / len(timeline)
    total, on_spot, saved, dollars_saved = 0.0, 0.0, 0.0, 0.0
    jobs, is_upper_bound = jobs_of(description), False
    prices = list(map(price_of, jobs))
    starts = [-math.inf, *(job.created for job in jobs[1:]), math.inf]
    for job, price, (start, end) in zip(jobs, prices, pairwise(starts), strict=False):
        billed = defaultdict[str, float](float)
        for span in spans:
            billed[span.activity] += max(0, min(span.end, end) - max(span.start, start)) / len(timeline) * span.billed
        all_billed, per_second = sum(billed.values()), (price or 0) / 3600
        # SageMaker gives spot's discount as fewer billable seconds, at the on-demand price.
        billable = job.billable_seconds if job.state in FINAL_STATES else None
        cost = per_second * (all_billed if billable is None else billable)
        total += cost
        for activity, share in billed.items():
            dollars[activity] += cost * share / (all_billed or 1)
        if job.request.get("EnableManagedSpotTraining"):
            is_upper_bound |= billable is None and (job is jobs[-1] or all_billed > 0)
            if job.training_seconds and billable is not None:
                on_spot += job.training_seconds
                saved += job.training_seconds - billable
                dollars_saved += (job.training_seconds - billable) * per_second
    is_priced = bool(prices) and None not in prices
    entries = [
        AccountEntry(name, worth, seconds[name], dollars[name] if is_priced else None)
        for name, (worth, _) in ACTIVITIES.items()
        if seconds[name]
    ]
    return Account(
        entries,
        total if is_priced else None,
        spot_savings=saved / on_spot if on_spot else None,
        spot_dollars_saved=dollars_saved if on_spot and is_priced else None,
        is_upper_bound=is_upper_bound,
    )
