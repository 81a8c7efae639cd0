"""Whether the ranks have trained on since a save, by the leader's view of their collectives. No I/O."""

import math
from collections.abc import Sequence

from orchestrator.diagnosis.evidence import RankState

_REPORTED_WITHIN = 1.1


class CollectiveProgress:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._grew_at: dict[int, tuple[float, float]] = {}  # the last two times

    def trained_since(self, ranks: Sequence[RankState], now: float) -> float:
        """The latest moment after which every rank is known to have trained on.

        Counts are sampled, so the first growth after a moment may be from before it.
        """
        for state in ranks:
            if self._counts.setdefault(state.rank, 0) != state.completed:
                self._counts[state.rank] = state.completed
                self._grew_at[state.rank] = self._grew_at.get(state.rank, (-math.inf, -math.inf))[1], now
        if not ranks or any(state.cause or state.exit_code for state in ranks):
            return -math.inf
        # One that had no group at its last sample may have one by now.
        latest = now if len(ranks) == 1 else now - 2 * _REPORTED_WITHIN
        counted = [state for state in ranks if not state.done and (state.group_size or 0) > 1]
        times = (self._grew_at.get(state.rank, (-math.inf,))[0] - _REPORTED_WITHIN for state in counted)
        return min([latest, *times])


def no_rank_waits(ranks: Sequence[RankState]) -> bool:
    """A rank that waits for another may be waiting for the rest of a save."""
    return bool(ranks) and not any(state.waiting or state.cause or state.exit_code for state in ranks)
