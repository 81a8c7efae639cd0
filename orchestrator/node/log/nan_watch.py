"""Warns when a metric in rank 0's lines turns NaN."""

import math
import re
import time
from contextlib import suppress

from orchestrator.contract.loglines import rank_source
from orchestrator.contract.metrics import NAN, metric_value
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.node.log.console import Console

# A match holds the GIL, and an agent that falls silent counts as lost. So the user's patterns see only the start of
# lines that have `nan`, one that is slow is dropped, and one that repeats a group, which can take for ever, is not run.
_LONGEST_LINE = 500
_SLOW_SECONDS = 0.05
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")


class NanWatch:
    """Looks at the lines that the console relays, and warns once for each metric."""

    def __init__(self, metrics: dict[str, str], console: Console) -> None:
        self._console = console
        self._patterns: dict[str, re.Pattern[str]] = {}
        for name, pattern in metrics.items():
            with suppress(re.error):  # the image's Python may be older than the client's
                if not _REPEATED_GROUP.search(pattern):
                    self._patterns[name] = re.compile(pattern)

    def see(self, source: str, lines: list[str]) -> None:
        if not self._patterns or source != rank_source(0):
            return
        for line in filter(NAN.search, lines):
            for name, pattern in list(self._patterns.items()):
                began = time.thread_time()
                is_nan = math.isnan(metric_value(pattern, line[:_LONGEST_LINE]) or 0)
                if is_nan or time.thread_time() - began > _SLOW_SECONDS:
                    self._patterns.pop(name, None)
                if is_nan:
                    summary, advice = f"the metric {name} is NaN", CAUSES["metric-nan"].advice
                    self._console.warn(Verdict("metric-nan", summary, evidence=[shorten(line, 200)], advice=advice))
