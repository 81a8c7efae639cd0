"""The geometry of the page's charts, which pages/charts.jinja draws. Positions are percentages of a chart's size."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import median_low

from orchestrator.contract.durations import format_duration
from orchestrator.runs.report import units
from orchestrator.runs.report.recording import NodeRecord
from orchestrator.runs.report.series import Series

MOST_LINES = 6  # beyond this, lines can no longer be told apart
MOST_LABELS = 16

_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400)
_SHADES = 8
_FAR_OFF = 10_000  # a browser draws no line to a point that is much further outside its chart
_OUTLIER = 10  # times the median


@dataclass(frozen=True)
class TimeAxis:
    """The horizontal axis: the run from its start to its end."""

    start: float
    end: float

    def at(self, time: float) -> float:
        """Return the position of a time, from 0 to 100."""
        return round(100 * min(1, max(0, (time - self.start) / ((self.end - self.start) or 1))), 2)

    def place(self, start: float, end: float) -> str:
        """Return the CSS that lays an element over this period."""
        return f"left:{self.at(start)}%;width:{self.at(end) - self.at(start):.2f}%"

    def marks(self, times: Iterable[float]) -> list[float]:
        """Return those positions of the times that can be told apart."""
        return sorted({round(self.at(time), 1) for time in times})

    def labels(self, most: int) -> list[tuple[str, float]]:
        """Return the text and the position of each tick."""
        length = self.end - self.start
        step = next((step for step in _TIME_STEPS if length / step < most), math.ceil(length / most / 86400) * 86400)
        ticks = [tick for tick in range(0, int(length) + 1, step) if tick <= length * 0.97]
        return [(format_duration(tick), self.at(self.start + tick)) for tick in ticks]


class CountAxis(TimeAxis):
    """The horizontal axis of curves that `by_count` made."""

    @classmethod
    def of(cls, curves: Iterable[Series]) -> "CountAxis":
        return cls(1, max(series.points[-1].time for series in curves if series.points))

    def labels(self, most: int) -> list[tuple[str, float]]:
        ticks = [tick for tick in _value_ticks(self.start, self.end) if self.start <= tick <= self.end and not tick % 1]
        return [(units.number(tick), self.at(tick)) for tick in ticks]


@dataclass(frozen=True)
class ValueAxis:
    """The vertical axis of a line chart, from its first tick to its last."""

    ticks: list[float]

    @classmethod
    def of(cls, curves: Iterable[Series], from_zero: bool) -> "ValueAxis":
        drawn = [series for series in curves if series.points]
        low = 0 if from_zero else min(series.low for series in drawn)
        return cls(_value_ticks(low, max(series.high for series in drawn)))

    def at(self, value: float) -> float:
        """Return the position of a value, from 0 at the top to 100."""
        position = 100 * (self.ticks[-1] - value) / (self.ticks[-1] - self.ticks[0])
        return round(max(-_FAR_OFF, min(_FAR_OFF, position)), 1)


@dataclass(frozen=True)
class ResourceCurves:
    """Every node's use of one resource, such as the GPU."""

    title: str
    show: Callable[[float], str]
    curves: dict[str, Series]  # by node
    mean: float
    peak: float


def usage_curves(nodes: Mapping[str, NodeRecord]) -> list[ResourceCurves]:
    """Return the curves of each resource that any node measured."""
    resources = []
    for key, (title, show) in units.USAGE_UNITS.items():
        curves = {node: record.usage.get(key, Series()) for node, record in nodes.items()}
        if known := [series for series in curves.values() if series.points]:
            mean, peak = sum(one.mean for one in known) / len(known), max(one.high for one in known)
            resources.append(ResourceCurves(title, show, curves, mean, peak))
    return resources


def by_count(series: Series) -> Series:
    """Return the curve over the number of its values, as runs that are compared start and go at different times."""
    counted, counts = Series(), accumulate(point.samples for point in series.points)
    counted.points = [point._replace(time=count) for point, count in zip(series.points, counts, strict=True)]
    return counted


def typical(curves: Iterable[Series]) -> list[Series]:
    """Return the curves to fit an axis to, without those that diverged and would flatten the others."""
    sizes = {series: max(abs(series.low), abs(series.high)) for series in curves if series.points}
    limit = _OUTLIER * median_low(sizes.values()) or math.inf
    return [series for series, size in sizes.items() if size <= limit]


def line(axis: TimeAxis, scale: ValueAxis, series: Series) -> list[str]:
    """Return the points of an SVG polyline. The first comes twice, so that a single one shows."""
    return [f"{axis.at(point.time)},{scale.at(point.value)}" for point in series.points[:1] + series.points]


def band(axis: TimeAxis, scale: ValueAxis, series: Series) -> list[str]:
    """Return the points of an SVG polygon around a curve's extremes."""
    highs = [f"{axis.at(point.time)},{scale.at(point.high)}" for point in series.points]
    return highs + [f"{axis.at(point.time)},{scale.at(point.low)}" for point in reversed(series.points)]


def labelled_nodes(nodes: Collection[str], culprits: Collection[str]) -> tuple[int, set[str]]:
    """Return how many rows share a label, and who has one: culprits, and others at even steps where there is room."""
    step = math.ceil(len(nodes) / MOST_LABELS)
    labelled: list[int] = []
    blamed = [index for index, node in enumerate(nodes) if node in culprits]
    for index in (*blamed, *range(0, len(nodes), step)):
        if all(abs(index - other) >= step for other in labelled):
            labelled.append(index)
    return step, {node for index, node in enumerate(nodes) if index in labelled}


def highest_mean(curves: Iterable[Series]) -> float:
    """Return the value that gets a heat chart's strongest shade."""
    return max(point.value for series in curves for point in series.points) or 1


def shades(axis: TimeAxis, series: Series, high: float) -> list[tuple[str, float]]:
    """Return an SVG path and its opacity for each shade in one node's strip of a heat chart."""
    stretches: list[tuple[float, float, int]] = []
    for point in series.points:
        right, shade = axis.at(point.time), round(_SHADES * max(0, point.value) / high)
        left = (
            stretches.pop()[0]
            if stretches and stretches[-1][2] == shade
            else stretches[-1][1]
            if stretches
            else max(0, right - 0.5)
        )
        stretches.append((left, right, shade))
    paths = defaultdict(list)
    for left, right, shade in stretches:
        paths[shade].append(f"M{left:g} 0H{right:g}V1H{left:g}")
    return [("".join(path), shade / _SHADES) for shade, path in paths.items() if shade]


def _value_ticks(low: float, high: float) -> list[float]:
    """Return round values that enclose the range."""
    spread = high - low if high - low > max(abs(high) * 1e-3, 1e-300) else abs(high) * 0.1 or 1
    unit = 10.0 ** math.floor(math.log10(max(spread, 1e-300) / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if spread / (unit * factor) <= 4)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]
