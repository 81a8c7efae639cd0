"""The leader's view of all nodes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.silence import Contact
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.messages import NodeReport, NumberedOrder
from orchestrator.node.orders import Order
from orchestrator.node.system.clock import Clock, Wakeup

_NO_REPORT_YET = NodeReport()


@dataclass
class Member:
    """One node as the leader knows it."""

    order: NumberedOrder = field(default_factory=NumberedOrder)
    report: NodeReport = field(default_factory=NodeReport)  # its last, which may be about an earlier order
    heard_at: float | None = None  # None until it has joined
    closed: bool = False  # its agent has hung up, and listens no more
    send_now: Callable[[], None] = lambda: None  # sends it `order`; `session.py` sets it for each connection

    @property
    def current(self) -> NodeReport:
        """Its report on its current order."""
        return self.report if self.report.order_number == self.order.number else _NO_REPORT_YET


class Cluster:
    """Holds each node's order and report. `session.py` keeps them in step with the nodes."""

    def __init__(self, hosts: list[str], clock: Clock) -> None:
        self.members = {host: Member() for host in hosts}
        self.wakeup = Wakeup()  # set when the leader should look at the reports
        self._clock = clock
        self._last_order_number = 0

    def on_message(self, host: str, report: NodeReport | None) -> None:
        """Take in a node's report, or with None its heartbeat."""
        member = self.members[host]
        if member.heard_at is None:
            self.wakeup.set()
        if report and report.serial > member.report.serial:
            if report.urgent_part() != member.report.urgent_part():
                self.wakeup.set()
            member.report = report
        # Last: if a report that raises counted as a sign of life, the job would wait for that node for ever.
        member.heard_at, member.closed = self._clock.now(), False

    def set_orders(self, orders: Mapping[str, Order[Any]], attempt: AttemptConfig) -> None:
        """Give each of these hosts its new order."""
        self._last_order_number += 1
        for host, order in orders.items():
            self.members[host].order = NumberedOrder(self._last_order_number, order, attempt)
            self.members[host].send_now()

    def set_inspect(self, inspect: bool) -> None:
        """Have all nodes report their ranks' stacks, or stop doing so."""
        for member in self.members.values():
            if member.order.inspect != inspect:
                member.order = replace(member.order, inspect=inspect)
                member.send_now()

    def contacts(self, hosts: Iterable[str] | None = None) -> dict[str, Contact]:
        """Return how long each node has been silent. Nodes that have not joined are left out."""
        now = self._clock.now()
        members = ((host, self.members[host]) for host in (self.members if hosts is None else hosts))
        return {host: Contact(now - node.heard_at, node.closed) for host, node in members if node.heard_at is not None}

    def ranks(self) -> list[RankState]:
        return [state for member in self.members.values() for state in member.current.ranks]

    @property
    def stopping(self) -> bool:
        """Whether any node has had SIGTERM."""
        return any(member.report.stopping for member in self.members.values())
