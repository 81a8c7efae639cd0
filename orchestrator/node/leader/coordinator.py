"""Gives the leader's orders and waits for the results, with an eye on stops and lost nodes."""

from collections.abc import Callable, Mapping

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.diagnosis.silence import JOIN_TIMEOUT
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.link.codec import Result
from orchestrator.node.link.wire import HEARTBEAT, Refused
from orchestrator.node.log.console import Console
from orchestrator.node.messages import NodeReport
from orchestrator.node.orders import Order
from orchestrator.node.system.clock import Clock

Orders = Order[Result] | Mapping[str, Order[Result]]  # one for all nodes, or by host

_REMIND_EVERY = 30.0


class Stopped(Exception):
    """Some node got SIGTERM."""


class Coordinator:
    """The leader's handle on all nodes, its own included."""

    def __init__(
        self,
        cluster: Cluster,
        attempt: AttemptConfig,
        console: Console,
        clock: Clock,
        blame_lost: Callable[[list[str], bool], Verdict],
    ) -> None:
        """`blame_lost` makes the verdict on silent hosts, and is told whether they have hung up."""
        self.cluster = cluster
        self.attempt = attempt  # goes out with every order
        self._console = console
        self._clock = clock
        self._blame_lost = blame_lost

    async def wait_for_joins(self, refusals: Mapping[str, Refused]) -> None:
        """Wait until every node has connected. `refusals` says why our server last turned a host away."""
        began = reminded = self._clock.now()
        while absent := [host for host, member in self.cluster.members.items() if member.heard_at is None]:
            self.check_for_stop()
            self._check_for_loss(list(self.cluster.members))
            refusal = next((refusals[host] for host in absent if host in refusals), None)
            why = f" ({refusal})" if refusal else ""
            if self._clock.now() - began >= JOIN_TIMEOUT:
                cause = "host-unresolved" if refusal and refusal.unresolved else "rendezvous-timeout"
                raise JobFailure(blame_nodes(cause, absent, f"{name_some(absent)} did not join in 15 minutes{why}"))
            if self._clock.now() - reminded >= _REMIND_EVERY:
                reminded = self._clock.now()
                self._console.info(f"waiting for {name_some(absent)}{why}")
            await self.cluster.wakeup.wait(HEARTBEAT)

    def send(self, orders: Orders[Result]) -> None:
        """Give orders without waiting for them. Raises Stopped."""
        self.check_for_stop()
        self.cluster.set_orders(self._by_host(orders), self.attempt)

    async def gather(self, orders: Orders[Result]) -> dict[str, Result]:
        """Give orders and return every result. Raises JobFailure if one of the nodes fails or is lost, and Stopped."""
        self.send(orders := self._by_host(orders))
        while True:
            self.check_for_stop()
            reports = {host: self.cluster.members[host].current for host in orders}
            if failed := next((report.failure for report in reports.values() if report.failure), None):
                raise JobFailure(failed)
            if all(report.done for report in reports.values()):
                return _results(orders, reports)
            self._check_for_loss(list(orders))
            await self.cluster.wakeup.wait(HEARTBEAT)

    async def ask_leader(self, order: Order[Result]) -> Result:
        """Do as `gather` does, for the leader's own node alone."""
        leader = next(iter(self.cluster.members))
        return (await self.gather({leader: order}))[leader]

    async def gather_best_effort(self, orders: Orders[Result], until_lost: bool = False) -> dict[str, Result]:
        """Give orders and return the results that can be had; failures become warnings. It is for the end of a job.

        A silent node is given a few seconds, or with `until_lost` the full heartbeat timeout.
        """
        self.cluster.set_orders(orders := self._by_host(orders), self.attempt)
        while True:
            reports = {host: self.cluster.members[host].current for host in orders}
            pending = [host for host, report in reports.items() if not report.done and not report.failure]
            if all(
                contact.is_lost(self.attempt.hang_timeout) if until_lost else contact.is_out_of_reach
                for contact in self.cluster.contacts(pending).values()
            ):
                for failed in filter(None, (report.failure for report in reports.values())):
                    self._console.warn(failed)
                return _results(orders, reports)
            await self.cluster.wakeup.wait(HEARTBEAT)

    async def wait_for_stop(self, seconds: float) -> None:
        deadline = self._clock.now() + seconds
        while self._clock.now() < deadline and not self.cluster.stopping:
            await self.cluster.wakeup.wait(HEARTBEAT)

    def check_for_stop(self) -> None:
        if self.cluster.stopping:
            raise Stopped

    def lost_verdict(self, hosts: list[str]) -> Verdict:
        """Return the verdict on silent hosts. Those that have hung up are blamed before the others."""
        closed = [host for host in hosts if self.cluster.members[host].closed]
        return self._blame_lost(closed or hosts, bool(closed))

    def _by_host(self, orders: Orders[Result]) -> Mapping[str, Order[Result]]:
        return dict.fromkeys(self.cluster.members, orders) if isinstance(orders, Order) else orders

    def _check_for_loss(self, hosts: list[str]) -> None:
        contacts = self.cluster.contacts(hosts)
        if any(contact.is_lost(self.attempt.hang_timeout) for contact in contacts.values()):
            raise JobFailure(self.lost_verdict([host for host, contact in contacts.items() if contact.quiet]))


def _results(orders: Mapping[str, Order[Result]], reports: Mapping[str, NodeReport]) -> dict[str, Result]:
    return {host: orders[host].unpack_result(report.result) for host, report in reports.items() if report.done}
