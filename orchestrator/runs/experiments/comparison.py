"""Runs side by side: the settings in which they differ, and their metrics."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, overload

from orchestrator.backends.base import Description
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.names import name_some
from orchestrator.runs.experiments.sweep import THREADS
from orchestrator.runs.jobs import RunJobs
from orchestrator.runs.pages import render, save_page
from orchestrator.runs.record import differing_keys, setting_text
from orchestrator.runs.report import charts, units
from orchestrator.runs.report.recording import RANK_0_TAG, Recording
from orchestrator.runs.report.series import Series
from orchestrator.runs.status import jobs_of

MOST_CURVES = 50  # on the page
# SageMaker's own final value is the last finite one, which could make a run that diverged the best.
CHECKED_IN_THE_LOG = 20


@dataclass
class ComparedRun:
    """One row of a comparison."""

    name: str
    state: str
    settings: dict[str, Any]  # those that differ between the runs; None where this run has no such key
    metrics: dict[str, float]  # the last value of each, which may be NaN
    curves: dict[str, Series] | None = field(default=None, repr=False)  # once its log was read

    def setting_text(self, key: str) -> str:
        return setting_text(self.settings[key])

    def metric_text(self, name: str) -> str:
        return units.number(self.metrics[name]) if name in self.metrics else "-"

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}
        return {"name": self.name, "state": self.state, "settings": self.settings, "metrics": metrics}


class Comparison(Sequence[ComparedRun]):
    """The rows of some runs, best first under `by`."""

    def __init__(self, runs: Sequence[RunJobs], by: str | None = None, highest: bool = False) -> None:
        if highest and not by:
            raise UsageError("--max needs the metric to rank by; add --by METRIC")
        self.by, self.highest = by, highest
        self.notes: list[str] = []
        self._threads = THREADS if any(jobs.on == "sagemaker" for jobs in runs) else 1
        with ThreadPoolExecutor(self._threads) as pool:
            self._runs = {jobs.run_name: (jobs, run) for jobs, run in pool.map(_with_record, runs)}
        settings = {name: jobs.record(run).settings for name, (jobs, run) in self._runs.items()}
        self.keys = differing_keys(settings.values())
        self.metric_names = list(dict.fromkeys(name for _, run in self._runs.values() for name in _defined(run)))
        if by and by not in self.metric_names:
            known = f"they have {name_some(self.metric_names, 10)}" if self.metric_names else "add `metrics` to the job"
            raise UsageError(f"none of these runs has a metric named {by}; {known}")
        self._rows = [
            ComparedRun(name, run.state, {key: settings[name].get(key) for key in self.keys}, _final_metrics(run) or {})
            for name, (_, run) in self._runs.items()
        ]
        unknown = [row for row in self._rows if _final_metrics(self._runs[row.name][1]) is None]
        self._read_logs(unknown, keep_curves=len(unknown) <= MOST_CURVES)
        self._read_first(CHECKED_IN_THE_LOG)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> ComparedRun: ...
    @overload
    def __getitem__(self, index: slice) -> list[ComparedRun]: ...
    def __getitem__(self, index: int | slice) -> ComparedRun | list[ComparedRun]:
        return self._rows[index]

    def __repr__(self) -> str:
        return repr(self._rows)

    def heading(self, key: str) -> str:
        """Return a setting's name for a table, in which a hyperparameter needs no prefix unless its name is taken."""
        short = key.removeprefix("hyperparameters.")
        return key if short in (*self.keys, *self.metric_names) else short

    def to_list(self) -> list[dict[str, Any]]:
        return [row.to_dict() for row in self._rows]

    def html(self) -> str:
        """Return one self-contained page, with the table and the first runs' curves."""
        self._read_first(MOST_CURVES)
        drawn = self._rows[:MOST_CURVES]
        by_metric: dict[str, dict[str, Series]] = {}
        for metric in self.metric_names:
            curves = {row.name: charts.by_count((row.curves or {}).get(metric, Series())) for row in drawn}
            by_metric |= {metric: curves} if any(series.points for series in curves.values()) else {}
        helpers = {"charts": charts, "units": units}
        return render("comparison.jinja", comparison=self, drawn=drawn, curves_by_metric=by_metric, **helpers)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the page, and return its path."""
        return save_page(self.html(), path)

    def _repr_html_(self) -> str:
        return render("frame.jinja", page=self.html())

    def _read_first(self, count: int) -> None:
        """Sort the rows, and read logs until those of the first are all read."""
        while True:
            self._rows.sort(key=self._rank)
            if not (unread := [row for row in self._rows[:count] if row.curves is None]):
                return
            self._read_logs(unread, keep_curves=True)

    def _rank(self, row: ComparedRun) -> float:
        value = row.metrics.get(self.by or "", math.nan)
        return math.inf if not math.isfinite(value) else -value if self.highest else value

    def _read_logs(self, rows: list[ComparedRun], *, keep_curves: bool) -> None:
        def read(row: ComparedRun) -> None:
            try:
                curves = _curves(*self._runs[row.name])
            except OrchestratorError as error:
                self.notes[:] = self.notes or [f"the log of {row.name} could not be read: {error}"]
                curves = {}
            row.metrics |= {name: series.last for name, series in curves.items()}
            row.curves = curves if keep_curves else None

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(read, rows))


def _with_record(jobs: RunJobs) -> tuple[RunJobs, Description]:
    jobs.record(run := jobs.describe())
    return jobs, run


def _defined(run: Description) -> Iterator[str]:
    return (metric["Name"] for metric in run.request.get("AlgorithmSpecification", {}).get("MetricDefinitions", ()))


def _final_metrics(run: Description) -> dict[str, float] | None:
    """Return the values that the backend has of all the run's jobs, or None if only the log can tell."""
    each = [job.final_metrics for job in jobs_of(run)]
    return None if None in each else {name: value for one in each for name, value in (one or {}).items()}


def _curves(jobs: RunJobs, run: Description) -> dict[str, Series]:
    """Return the metrics that rank 0's lines give a value."""
    recording = Recording(run.request)
    is_ours = jobs.record(run).command is not None
    for line in jobs.logs(containing=(RANK_0_TAG,) * is_ours) if recording.metrics else ():
        if line and (line.text.startswith(RANK_0_TAG) or not is_ours):
            recording.add(line)
    return {name: series for name, series in recording.metrics.items() if series.samples}
