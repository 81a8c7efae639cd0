"""The leader's way of giving an order and waiting for it, with an eye on stops and lost nodes."""

from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.diagnosis.silence import JOIN_TIMEOUT
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.link.wire import HEARTBEAT
from orchestrator.node.log.console import Console
from orchestrator.node.system.clock import Clock

Details = Mapping[str, dict[str, Any]]  # by host

_REMIND_EVERY = 30.0


class Stopped(Exception):
    """Some node got SIGTERM."""


class Coordinator:
    def __init__(
        self,
        cluster: Cluster,
        console: Console,
        clock: Clock,
        hang_timeout: float | None,
        lost: Callable[[list[str], bool], Verdict],
    ) -> None:
        self.attempt = console.attempt
        self.cluster = cluster
        self._console = console
        self._clock = clock
        self._hang_timeout = hang_timeout
        self._lost = lost

    def everyone(self, **details: Any) -> Details:
        return dict.fromkeys(self.cluster.members, details)

    async def wait_for_joins(self, refusals: Mapping[str, str]) -> None:
        began = reminded = self._clock.now()
        while absent := [host for host, member in self.cluster.members.items() if member.heard_at is None]:
            self.check_for_stop()
            self._check_for_loss(list(self.cluster.members))
            why = next((f" ({refusals[host]})" for host in absent if host in refusals), "")
            if self._clock.now() - began >= JOIN_TIMEOUT:
                cause = "host-unresolved" if "resolve" in why else "rendezvous-timeout"
                raise JobFailure(blame_nodes(cause, absent, f"{name_some(absent)} did not join in 15 minutes{why}"))
            if self._clock.now() - reminded >= _REMIND_EVERY:
                reminded = self._clock.now()
                self._console.info(f"waiting for {name_some(absent)}{why}")
            await self.cluster.wakeup.wait(HEARTBEAT)

    def give(self, action: str, details: Details) -> None:
        self.check_for_stop()
        self.cluster.order(action, self.attempt, details)

    async def ask(self, action: str, details: Details) -> dict[str, dict[str, Any]]:
        """Every result. Raises JobFailure if one of these nodes fails or is lost, and Stopped."""
        self.give(action, details)
        while True:
            self.check_for_stop()
            reports = {host: self.cluster.members[host].current for host in details}
            if failed := next((report.failure for report in reports.values() if report.failure), None):
                raise JobFailure(failed)
            results = {host: report.result for host, report in reports.items() if report.result is not None}
            if len(results) == len(details):
                return results
            self._check_for_loss(list(details))
            await self.cluster.wakeup.wait(HEARTBEAT)

    async def tell(self, action: str, details: Details, patiently: bool = False) -> dict[str, dict[str, Any]]:
        """For the end of a job, which nothing may hold up: the results that can be had. Failures become warnings."""
        self.cluster.order(action, self.attempt, details)
        while True:
            reports = {host: self.cluster.members[host].current for host in details}
            pending = [host for host, report in reports.items() if report.result is None and not report.failure]
            contacts = self.cluster.contacts(pending).values()
            if all(each.is_lost(self._hang_timeout) if patiently else each.is_out_of_reach for each in contacts):
                for failed in filter(None, (report.failure for report in reports.values())):
                    self._console.warn(failed)
                return {host: report.result for host, report in reports.items() if report.result is not None}
            await self.cluster.wakeup.wait(HEARTBEAT)

    async def wait_for_stop(self, seconds: float) -> None:
        deadline = self._clock.now() + seconds
        while self._clock.now() < deadline and not self.cluster.stopping:
            await self.cluster.wakeup.wait(HEARTBEAT)

    def check_for_stop(self) -> None:
        if self.cluster.stopping:
            raise Stopped

    def lost_verdict(self, hosts: list[str]) -> Verdict:
        closed = [host for host in hosts if self.cluster.members[host].closed]
        return self._lost(closed or hosts, bool(closed))

    def _check_for_loss(self, hosts: list[str]) -> None:
        contacts = self.cluster.contacts(hosts)
        if any(contact.is_lost(self._hang_timeout) for contact in contacts.values()):
            raise JobFailure(self.lost_verdict([host for host, contact in contacts.items() if contact.quiet]))
