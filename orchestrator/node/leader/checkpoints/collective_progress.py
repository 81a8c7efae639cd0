"""Tells whether the ranks have trained on since a save, by the leader's view of their collectives. No I/O."""

import math
from collections.abc import Sequence

from orchestrator.diagnosis.evidence import RankState

_REPORTED_WITHIN = 1.1  # seconds from a collective to the leader's knowing of it


class CollectiveProgress:
    """Remembers when each rank's count of completed collectives grew."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._grew_at: dict[int, tuple[float, float]] = {}  # the last two times

    def trained_since(self, ranks: Sequence[RankState], now: float) -> float:
        """Return the latest moment after which every rank is known to have trained on.

        Counts are sampled, so the first growth that is seen after a moment may have happened before it.
        """
        for state in ranks:
            if self._counts.setdefault(state.rank, 0) != state.completed:
                self._counts[state.rank] = state.completed
                self._grew_at[state.rank] = self._grew_at.get(state.rank, (-math.inf, -math.inf))[1], now
        if not ranks or any(state.cause or state.exit_code for state in ranks):
            return -math.inf
        # A rank that had no process group at its last sample may have one by now.
        latest = now if len(ranks) == 1 else now - 2 * _REPORTED_WITHIN
        counted = [state for state in ranks if not state.done and (state.group_size or 0) > 1]
        times = (self._grew_at.get(state.rank, (-math.inf,))[0] - _REPORTED_WITHIN for state in counted)
        return min([latest, *times])


def no_rank_waits(ranks: Sequence[RankState]) -> bool:
    """Return whether all ranks are healthy and none waits for another, which might still be saving."""
    return bool(ranks) and not any(state.waiting or state.cause or state.exit_code for state in ranks)
