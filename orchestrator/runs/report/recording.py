"""What a report needs of a log, gathered in one pass and in memory that does not grow with the log's length."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.base import LogLine
from orchestrator.contract.events import Event
from orchestrator.contract.loglines import rank_source, tag_line
from orchestrator.contract.metrics import metric_value
from orchestrator.contract.state import RunState
from orchestrator.contract.state.payloads import StartedEvent, UsageEvent
from orchestrator.runs.report.series import Series

RANK_0_TAG = tag_line(rank_source(0), "").strip()

_LAST_LINES = 40
_LONGEST_LINE = 2000  # for a metric's pattern, which may be slow
_LONGEST_SHOWN = 400
_MOST_SAVES = 2000


@dataclass
class NodeRecord:
    """What a report shows of one node."""

    usage: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    collectives: int | None = None  # in the current attempt
    phase: str | None = None
    last_lines: deque[LogLine] = field(default_factory=lambda: deque(maxlen=_LAST_LINES))


class Recording:
    """Reads a log line by line into the run's state, its metrics, and each node's usage and last lines."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self.state = RunState(max_saves=_MOST_SAVES)
        self.nodes: dict[str, NodeRecord] = defaultdict(NodeRecord)
        self.metrics: dict[str, Series] = {}
        self.notes: list[str] = []
        self._patterns: dict[str, re.Pattern[str]] = {}
        for metric in request.get("AlgorithmSpecification", {}).get("MetricDefinitions", []):
            try:
                self._patterns[metric["Name"]], self.metrics[metric["Name"]] = re.compile(metric["Regex"]), Series()
            except re.error as error:
                self.notes.append(
                    f"the metric {metric['Name']} is left out, as Python cannot read its pattern: {error}"
                )

    def add(self, line: LogLine) -> None:
        if event := Event.from_line(line.text):
            self._add_event(event)
            return
        short = len(line.text) <= _LONGEST_SHOWN
        self.nodes[line.node].last_lines.append(line if short else LogLine(line.node, line.time, _truncated(line.text)))
        for name, pattern in self._patterns.items():
            if (value := metric_value(pattern, line.text[:_LONGEST_LINE])) is not None:
                self.metrics[name].add(line.time, value)

    def _add_event(self, event: Event) -> None:
        if not math.isfinite(event.time):
            return
        record = self.nodes[event.node]
        match self.state.apply(event):
            case UsageEvent(readings=readings):
                for name, value in readings.items():
                    if 0 <= value < 1e30:
                        record.usage[name].add(event.time, value)
            case StartedEvent():
                for series in record.usage.values():  # between two containers, the node used nothing
                    series.add(series.points[-1].time, 0)
                    series.add(event.time, 0)
        if node := self.state.nodes.get(event.node):
            record.phase, record.collectives = node.phase_or_ending, node.collectives


def _truncated(text: str) -> str:
    return text[:_LONGEST_SHOWN] + "..."
