"""Finds who passed the wrong size, when Gloo has aborted a rank for a message that was longer than it expected.

That rank has the smaller tensor, but is the culprit only if the others agree. Its own Flight Recorder is lost with it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState, at, blame, who

_WIDEST_ELEMENT = 16  # bytes


def blame_size_mismatch(abort: Verdict, ranks: Sequence[RankState]) -> Verdict:
    """Correct the verdict on the aborted ranks by the last calls of the others."""
    aborted = [state for state in ranks if state.rank in abort.ranks]
    others = [state for state in ranks if state.rank not in abort.ranks]
    shared = [
        (state, position)
        for state in others
        for position in state.positions or ()
        if position.member_ranks().intersection(abort.ranks)
    ]
    calls: dict[tuple[str, int], dict[str, list[RankState]]] = defaultdict(lambda: defaultdict(list))
    for state, position in shared:
        for back, call in enumerate(reversed(position.recent)):
            calls[position.key, position.entered - back][call].append(state)
    if sides := next((sides for _, sides in sorted(calls.items()) if len(sides) > 1), None):
        (_, smaller), *_, (call, larger) = sorted(sides.items(), key=lambda side: _elements(side[0]))
        small = [*aborted, *smaller]
        culprits = larger if len(larger) < len(small) else small if len(small) < len(larger) else [*larger, *small]
    else:
        # A rank that has not got past a smaller group's collective shows that it happened there.
        last = [(state, position) for state, position in shared if position.latest and position.recent]
        # Unless it was asynchronous, and the ranks have gone on to calls that are too small for that message.
        sent = re.search(r"(\d+) vs \d+", " ".join(abort.evidence))
        least = int(sent[1]) / _WIDEST_ELEMENT if sent else 0
        if last and all(0 < _elements(position.recent[-1]) < least for _, position in last):
            earlier = [
                (state, position)
                for state, position in shared
                if position.recent and _elements(position.recent[-1]) >= least
            ]
            last = [(replace(state, line=""), position) for state, position in earlier]
        smallest = min(
            (position for _, position in last), key=lambda position: len(position.member_ranks()), default=None
        )
        larger = [state for state, position in last if smallest and position.key == smallest.key]
        if not smallest or not larger:
            culprits = [*aborted, *others] if len(others) == 1 else aborted
            return blame(abort.cause, culprits, abort.summary, abort.evidence)
        call, small = smallest.recent[-1], aborted
        culprits = aborted if len(larger) > len(aborted) else [*aborted, *larger]
    summary = f"{who(larger)} called {call}{at(larger[0])}, while {who(small)} expected fewer elements and Gloo aborted"
    return blame(abort.cause, culprits, summary, abort.evidence)


def _elements(call: str) -> int:
    """Return 8 for `all_reduce of 8 x Float`, and 0 for a call without a size."""
    return next((int(word) for word in call.split() if word.isdecimal()), 0)
