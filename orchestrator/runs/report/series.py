"""A curve of any length in bounded memory."""

import math
from itertools import pairwise
from typing import NamedTuple

_MOST_POINTS = 400


class Point(NamedTuple):
    """One or more neighbouring samples."""

    time: float
    value: float  # the mean of the samples that it stands for
    low: float
    high: float
    samples: int = 1


class Series:
    """A curve of bounded size. When it is full, neighbours merge, and keep their extremes so that no spike vanishes."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.last = math.nan  # as it was logged, so possibly not finite
        self.samples = 0
        self._samples_per_point = 1

    def add(self, time: float, value: float) -> None:
        self.last, self.samples = value, self.samples + 1
        if not (math.isfinite(time) and abs(value) < 1e300):
            return
        point = Point(time, value, value, value)
        if self.points and self.points[-1].samples < self._samples_per_point:
            point = _merged(self.points.pop(), point)
        elif len(self.points) == _MOST_POINTS:
            self.points = list(map(_merged, self.points[::2], self.points[1::2]))
            self._samples_per_point *= 2
        self.points.append(point)

    @property
    def low(self) -> float:
        return min(point.low for point in self.points)

    @property
    def high(self) -> float:
        return max(point.high for point in self.points)

    @property
    def mean(self) -> float:
        """The mean over time, in which each sample stands for the time since the one before."""
        span = self.points[-1].time - self.points[0].time
        if span <= 0:
            return self.points[-1].value
        pairs = pairwise(self.points)
        return sum(point.value * ((point.time - before.time) / span) for before, point in pairs)


def _merged(first: Point, second: Point) -> Point:
    samples = first.samples + second.samples
    value = first.value + (second.value - first.value) * (second.samples / samples)
    return Point(second.time, value, min(first.low, second.low), max(first.high, second.high), samples)
