"""Warnings about jobs that run, but waste what they pay for."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from orchestrator.contract.durations import format_duration
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.diagnosis.evidence import RankState, blame, blame_nodes, who

# A window is long enough to hold several steps, so that one long pause, such as validation, spoils only one.
_WINDOW_POLLS = 40
_WINDOW_STEPS = 3
_WINDOWS_IN_A_ROW = 3
_LEAST_GAP = 0.3  # between the share of time that the others wait, and the straggler's

_IDLE_GPU = 0.1
_LEAST_GPU_SECONDS = 120.0


class StragglerDetector:
    """Finds a straggler: a rank that rarely waits for a collective, while the others often do."""

    def __init__(self) -> None:
        self._start: dict[int, tuple[int, int]] = {}  # each rank's `looks` and `waits` when the window began
        self._completed = 0
        self._steps = 0
        self._suspect: int | None = None
        self._gaps: list[float] = []

    def check(self, ranks: Sequence[RankState]) -> Verdict | None:
        """Take a snapshot, and return a warning once one rank has been the slowest for several windows in a row."""
        if len(ranks) < 2 or not all(state.completed and not state.finished for state in ranks):
            return None
        if self._start.keys() != {state.rank for state in ranks}:  # a script's own launcher can change the ranks
            self._start = {}
        self._steps += ranks[0].completed != self._completed
        self._completed = ranks[0].completed
        start = self._start
        if start and (
            self._steps < _WINDOW_STEPS or any(state.looks - start[state.rank][0] < _WINDOW_POLLS for state in ranks)
        ):
            return None
        self._start, self._steps = {state.rank: (state.looks, state.waits) for state in ranks}, 0
        if not start:
            return None
        shares = [(state.waits - start[state.rank][1]) / (state.looks - start[state.rank][0]) for state in ranks]
        least = shares.index(min(shares))
        gap = median(shares[:least] + shares[least + 1 :]) - shares[least]
        if gap < _LEAST_GAP or ranks[least].rank != self._suspect:
            self._suspect, self._gaps = ranks[least].rank, []
        if gap >= _LEAST_GAP:
            self._gaps.append(gap)
        if len(self._gaps) < _WINDOWS_IN_A_ROW:
            return None
        cost = median(self._gaps)
        summary = f"{who([ranks[least]])} is slow: the other ranks spend {cost:.0%} of their time waiting for it"
        return blame("straggler", [ranks[least]], f"{summary}, which costs {format_duration(cost * 3600)} an hour")


def idle_gpus(node: str, readings: Sequence[tuple[float, float]]) -> Verdict | None:
    """Warn if the GPUs were mostly idle, given the seconds and the GPU use, from 0 to 1, of each period of training."""
    total = sum(seconds for seconds, _ in readings)
    idle = sum(seconds for seconds, use in readings if use < _IDLE_GPU)
    if total < _LEAST_GPU_SECONDS or idle <= total / 2:
        return None
    summary = f"{node}: the GPUs sat idle for {idle / total:.0%} of {format_duration(total)} of training"
    return blame_nodes("gpu-idle", [node], summary)


def no_process_group(ranks: Sequence[RankState]) -> Verdict | None:
    """Warn of ranks that never formed a group of all ranks."""
    alone = [state for state in ranks if state.group_size is not None and state.group_size < len(ranks)]
    if len(ranks) < 2 or not alone:
        return None
    summary = f"{who(alone)} formed no process group of all {len(ranks)} ranks, so each one works alone"
    if launcher := next((state.launcher for state in alone if state.launcher), ""):
        summary = f"{who(alone)} formed no process group of all ranks: each {launcher} that the script started "
        verdict = blame("no-process-group", alone, summary + "trains a model of its own")
        return replace(verdict, advice=CAUSES["launcher-conflict"].advice)
    return blame("no-process-group", alone, summary)
