"""Works out who waits for whom, from the ranks' positions in their groups.

Ranks are compared by identity here, as two can have the same number while a script's own launcher starts.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.diagnosis.evidence import Position, RankState


@dataclass(frozen=True)
class Operation:
    """A collective or a transfer, with the ranks that have it as their oldest pending one in its group."""

    position: Position
    inside: list[tuple[RankState, Position]]

    def absent(self, among: "RankIndex") -> list[RankState]:
        """Return the members that are not known to have entered it."""
        return [state for state in among.members(self.position) if not state.has_entered(self.position)]


class RankIndex:
    """Finds the members of a group among some ranks."""

    def __init__(self, ranks: Sequence[RankState]) -> None:
        self._states: dict[int, list[RankState]] = defaultdict(list)
        for state in ranks:
            self._states[state.rank].append(state)

    def members(self, position: Position) -> list[RankState]:
        return [state for rank in sorted(position.member_ranks() & self._states.keys()) for state in self._states[rank]]


def pending_operations(waiting: Sequence[RankState]) -> list[Operation]:
    """Group the ranks by the operations that they wait in, the one with most ranks first."""
    found: dict[tuple[str, int | None], Operation] = {}
    for state in waiting:
        for position in state.stuck_in():
            if position.sender is not None and not state.whole_record:
                position = replace(position, comparable=False)
            key = (position.key, position.pending if position.comparable else None)
            found.setdefault(key, Operation(position, [])).inside.append((state, position))
    return sorted(found.values(), key=lambda operation: -len(operation.inside))


def waited_for(operations: Sequence[Operation], free: Sequence[RankState]) -> list[RankState]:
    """Return those of the `free` ranks, which do not wait themselves, that one of the operations lacks."""
    among = RankIndex(free)
    return unique([state for operation in operations for state in operation.absent(among)])


@dataclass(frozen=True)
class Deadlock:
    """Ranks that each need the other for the first operation that they wait in."""

    culprits: list[RankState]  # the side that conflicts with most ranks
    is_reordered: bool  # both sides have called both collectives, in opposite orders


def find_deadlock(waiting: Sequence[RankState]) -> Deadlock | None:
    """Find two operations that each hold ranks which the other needs. Only a rank's first pending one counts."""
    heads = {id(state): state.stuck_in()[0] for state in waiting if state.stuck_in()}  # each rank's first operation
    among = RankIndex([state for state in waiting if id(state) in heads])
    # needs[here, there] has the ranks that the group `here` waits for, while they wait in the group `there`.
    needs: dict[tuple[str, str], list[RankState]] = defaultdict(list)
    for key, position in {position.key: position for position in heads.values()}.items():
        for state in among.members(position):
            own = heads[id(state)]
            batch = [
                pending for pending in state.stuck_in() if pending.sender is not None and pending.block == own.block
            ]
            # A root can complete its part of a broadcast, and go on, before the others get there.
            is_through = state.has_entered(position) and all(pending.key != key for pending in state.stuck_in())
            if key not in (own.key, *(pending.key for pending in batch)) and not is_through:
                needs[key, own.key].append(state)
    conflicts: Counter[int] = Counter()
    is_reordered = False
    for (here, there), states in needs.items():
        if opposite := needs.get((there, here)):
            conflicts.update(dict.fromkeys(map(id, states), len(opposite)))
            pairs = ((states[0], heads[id(opposite[0])]), (opposite[0], heads[id(states[0])]))
            is_reordered |= all(pending.sender is None and _has_queued(state, pending) for state, pending in pairs)
    if not conflicts:
        return None
    most = max(conflicts.values())
    culprits = [state for state in waiting if conflicts[id(state)] == most]
    return Deadlock(culprits, is_reordered)


def _has_queued(state: RankState, other: Position) -> bool:
    return any((own.key, own.pending) == (other.key, other.pending) for own in state.stuck_in())


def unique(states: Sequence[RankState]) -> list[RankState]:
    return list({id(state): state for state in states}.values())


def without(states: Sequence[RankState], others: Sequence[RankState]) -> list[RankState]:
    left_out = set(map(id, others))
    return [state for state in states if id(state) not in left_out]
