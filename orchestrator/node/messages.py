"""The messages between the leader and a node.

The protocol is two pieces of state, sent again whenever they change or a connection is made anew: the leader's order
for a node, and that node's report. Nothing is acknowledged or replayed, so a message may be late, lost or repeated.
"""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState
from orchestrator.node.link import wire


@dataclass(frozen=True)
class Order:
    number: int = 0
    action: str = "wait"
    attempt: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    inspect: bool = False  # can change without making it a new order

    def to_dict(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Order":
        wire.require(values, number=int, action=str, attempt=int, details=dict, inspect=bool)
        with wire.decoding():
            return cls(**values)


@dataclass(frozen=True)
class NodeReport:
    serial: int = 0
    order: int = 0  # the one that the rest is about
    result: dict[str, Any] | None = None  # once it has been carried out
    failure: Verdict | None = None
    ranks: list[RankState] = field(default_factory=list)
    stopping: bool = False

    def to_dict(self) -> dict[str, Any]:
        ranks = [state.to_dict() for state in self.ranks]
        return {**vars(self), "failure": self.failure and self.failure.to_dict(), "ranks": ranks}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "NodeReport":
        wire.require(values, serial=int, order=int, result=dict | None, failure=dict | None, ranks=list, stopping=bool)
        with wire.decoding():
            ranks = [RankState.from_dict(state) for state in values["ranks"]]
            failure = None if values["failure"] is None else Verdict.from_dict(values["failure"])
            return cls(**{**values, "failure": failure, "ranks": ranks})

    def news(self) -> tuple[object, ...]:
        """What the leader should hear of at once."""
        endings = sum(state.gone + (state.exit_code is not None) for state in self.ranks)
        return self.result is not None and self.order, bool(self.failure), self.stopping, endings
