"""Useful and lost time, and what each cost."""

from collections import defaultdict
from dataclasses import dataclass

from orchestrator.backends.base import FINAL_STATES, Description
from orchestrator.runs.report.timeline import ACTIVITIES, TimelineSpan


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
    description: Description, timeline: dict[str, list[TimelineSpan]], dollars_per_hour: float | None
) -> Account:
    """Add up the timeline by activity, and share the cost out over the billed time."""
    seconds, billed = defaultdict[str, float](float), defaultdict[str, float](float)
    for spans in timeline.values():
        for span in spans:
            seconds[span.activity] += (span.end - span.start) / len(timeline)
            billed[span.activity] += (span.end - span.start) / len(timeline) * span.billed
    all_billed = sum(billed.values())
    # SageMaker gives spot's discount as fewer billable seconds, at the on-demand price.
    billable = description.billable_seconds if description.state in FINAL_STATES else None
    used = description.training_seconds
    spot = bool(description.request.get("EnableManagedSpotTraining"))
    saved = used - billable if spot and used and billable is not None else None
    per_second = None if dollars_per_hour is None else dollars_per_hour / 3600
    dollars = None if per_second is None else per_second * (all_billed if billable is None else billable)
    entries = [
        AccountEntry(
            name, worth, seconds[name], None if dollars is None else dollars * billed[name] / (all_billed or 1)
        )
        for name, (worth, _) in ACTIVITIES.items()
        if seconds[name]
    ]
    return Account(
        entries,
        dollars,
        spot_savings=saved / used if saved is not None and used else None,
        spot_dollars_saved=saved * per_second if saved is not None and per_second is not None else None,
        is_upper_bound=spot and billable is None,
    )
