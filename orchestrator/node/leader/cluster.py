"""The leader's view of all nodes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.silence import Contact
from orchestrator.node.messages import NodeReport, Order
from orchestrator.node.system.clock import Clock, Wakeup


@dataclass
class Member:
    order: Order = field(default_factory=Order)
    report: NodeReport = field(default_factory=NodeReport)
    heard_at: float | None = None
    closed: bool = False
    send_now: Callable[[], None] = lambda: None

    @property
    def current(self) -> NodeReport:
        """Its report on its present order."""
        return self.report if self.report.order == self.order.number else _NOTHING_YET


_NOTHING_YET = NodeReport()


class Cluster:
    def __init__(self, hosts: list[str], clock: Clock) -> None:
        self.members = {host: Member() for host in hosts}
        self.wakeup = Wakeup()
        self._clock = clock
        self._orders = 0

    def hear(self, host: str, report: NodeReport | None) -> None:
        """None is a heartbeat. A report that raises is no sign of life, or the job would wait for it for ever."""
        member = self.members[host]
        if member.heard_at is None:
            self.wakeup.set()
        if report and report.serial > member.report.serial:
            if report.news() != member.report.news():
                self.wakeup.set()
            member.report = report
        member.heard_at, member.closed = self._clock.now(), False

    def order(self, action: str, attempt: int, details: Mapping[str, dict[str, Any]]) -> None:
        """`details` has an entry for each host that gets the order."""
        self._orders += 1
        for host, its_own in details.items():
            self.members[host].order = Order(self._orders, action, attempt, its_own)
            self.members[host].send_now()

    def ask_to_inspect(self, inspect: bool) -> None:
        for member in self.members.values():
            if member.order.inspect != inspect:
                member.order = replace(member.order, inspect=inspect)
                member.send_now()

    def contacts(self, hosts: Iterable[str] | None = None) -> dict[str, Contact]:
        """Of the nodes that have joined."""
        now = self._clock.now()
        members = ((host, self.members[host]) for host in (self.members if hosts is None else hosts))
        return {host: Contact(now - its.heard_at, its.closed) for host, its in members if its.heard_at is not None}

    def ranks(self) -> list[RankState]:
        return [state for member in self.members.values() for state in member.current.ranks]

    @property
    def stopping(self) -> bool:
        return any(member.report.stopping for member in self.members.values())
