"""Each node's half of the protocol: carry out the leader's order, report, and end alone if the leader is lost."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState, blame_nodes
from orchestrator.diagnosis.silence import JOIN_TIMEOUT, Contact
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.link.wire import HEARTBEAT, describe
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.log.console import Console
from orchestrator.node.messages import NodeReport, Order
from orchestrator.node.outcome import SPOT_TIMEOUT, Outcome
from orchestrator.node.system.clock import Clock, Wakeup, cancel

_OWN_ORDER = -1  # no leader's, so that a late report on it is not taken for an answer
_ENDING_ACTIONS = ("halt", "survey", "restore", "publish", "settle")


class Work(Protocol):
    on_change: Callable[[], None]

    async def carry_out(self, order: Order) -> dict[str, Any]: ...

    async def answer(self, verb: str, details: dict[str, Any]) -> dict[str, Any]: ...

    def ranks(self, inspect: bool) -> list[RankState]: ...

    def begin_stop(self) -> None: ...


class Follower:
    def __init__(
        self, config: NodeConfig, work: Work, console: Console, clock: Clock, lost: Callable[[list[str], bool], Verdict]
    ) -> None:
        self.report = NodeReport()
        self.send_now: Callable[[], None] = lambda: None
        self._config = config
        self._work = work
        self._console = console
        self._clock = clock
        self._lost = lost
        self._bugs = BugReporter(console, config.topology.host)
        self._bug: Exception | None = None
        self._wakeup = Wakeup()
        self._order = Order()
        self._task: asyncio.Task[None] | None = None
        self._outcome: Outcome | None = None
        self._stopping = False
        self._joined = False
        self._heard_at = clock.now()
        self._closed = False
        self._trouble: BaseException = EOFError()
        work.on_change = self._wakeup.set

    def hear(self, order: Order | None) -> None:
        """None is a heartbeat."""
        if order and order.number >= self._order.number and order != self._order:
            self._order = order
            self._wakeup.set()
        self._joined, self._heard_at, self._closed = True, self._clock.now(), False

    def lose(self, trouble: BaseException, closed: bool) -> None:
        self._trouble, self._closed = trouble, closed

    def stop(self) -> None:
        self._stopping = True
        if not self._outcome:
            self._work.begin_stop()
        self._wakeup.set()

    def give_up(self, bug: Exception) -> None:
        self._bug = bug
        self._wakeup.set()

    async def follow(self) -> Outcome:
        try:
            return await self._follow_orders()
        except Exception as error:
            return await self._end_after_bug(error)

    async def _follow_orders(self) -> Outcome:
        while True:
            if self._bug:
                raise self._bug
            order = self._order
            if order.action == "exit" and self._outcome:
                return self._outcome
            if order.number != self.report.order:
                await self._obey(order)
            self._tell(ranks=self._work.ranks(order.inspect) if order.action == "train" else [])
            if self._leader_is_lost():
                return await self._end_alone()
            await self._wakeup.wait(HEARTBEAT)

    async def _obey(self, order: Order) -> None:
        await cancel(self._task)
        self.report = NodeReport(self.report.serial + 1, order.number, stopping=self._stopping)
        self._console.attempt = order.attempt
        if order.action == "settle":
            self._outcome = Outcome.from_dict(order.details["outcome"])
        if not self._stopping or order.action in _ENDING_ACTIONS:
            self._task = asyncio.create_task(self._carry_out(order))

    async def _carry_out(self, order: Order) -> None:
        try:
            self._tell(result=await self._work.carry_out(order))
        except JobFailure as failure:
            self._tell(failure=failure.verdict)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            host = self._config.topology.host
            summary = self._console.redact(
                f"{host}: the agent could not {order.action}: {type(error).__name__}: {error}"
            )
            self._tell(failure=blame_nodes("disk-full" if full else "unknown", [host], summary))
        except Exception as error:  # whatever happens, the other nodes must hear of it
            self._tell(failure=self._bugs.verdict(order.action, error))

    def _tell(self, **news: Any) -> None:
        report = replace(self.report, stopping=self._stopping, **news)
        if report != self.report:
            self.report = replace(report, serial=report.serial + 1)
        self.send_now()

    def _leader_is_lost(self) -> bool:
        contact = Contact(self._clock.now() - self._heard_at, self._closed)
        if self._stopping or self._outcome:
            return contact.is_out_of_reach
        if not self._joined:
            return contact.silent_for >= JOIN_TIMEOUT
        ranks_work = any(state.working for state in self.report.ranks)
        contact = replace(contact, silent_for=contact.silent_for - SPOT_TIMEOUT * self._config.plan.spot)
        return contact.is_lost(self._config.plan.hang_timeout, ranks_work)

    async def _end_alone(self) -> Outcome:
        outcome = self._outcome or (Outcome("stopped") if self._stopping else Outcome("failed", self._own_verdict()))
        if not self._outcome:
            if outcome.verdict:
                self._console.log_verdict(outcome.verdict, restart=False, reason="the leader is out of reach")
            await self._obey(Order(_OWN_ORDER, "settle", self._order.attempt, self._own_settlement(outcome)))
        if self._task:
            await self._task
        return outcome

    async def _end_after_bug(self, bug: Exception) -> Outcome:
        """Places this node's model without a word to the others, as the bug may lie in the link."""
        task = "see the job to its end"
        if self._outcome or self._stopping:
            self._bugs.show(task, bug)
        with contextlib.suppress(Exception):  # the same bug, as the task reports
            await (self._task if self._outcome and self._task else cancel(self._task))
        if self._outcome:
            return self._outcome
        outcome = Outcome("stopped") if self._stopping else Outcome("failed", self._bugs.verdict(task, bug))
        if outcome.verdict:
            self._console.log_verdict(outcome.verdict, restart=False, reason="the agent cannot go on")
        steps = {"halt": {"stop": self._stopping}, "publish": {"strict": False}}
        for action, details in (*steps.items(), ("settle", self._own_settlement(outcome))):
            with self._bugs.shown(action):
                await self._work.carry_out(Order(_OWN_ORDER, action, self._order.attempt, details))
        return outcome

    def _own_settlement(self, outcome: Outcome) -> dict[str, Any]:
        keeps_model = self._config.topology.is_leader or self._config.plan.model_from == "all"
        return {"outcome": outcome.to_dict(), "keep": None if keeps_model else [], "drop": []}

    def _own_verdict(self) -> Verdict:
        topology = self._config.topology
        if self._joined:
            return self._lost([topology.leader], self._closed)
        cause = "host-unresolved" if isinstance(self._trouble, socket.gaierror) else "rendezvous-timeout"
        summary = (
            f"{topology.leader} could not be reached from {topology.host} in 15 minutes: {describe(self._trouble)}"
        )
        return blame_nodes(cause, [topology.leader], summary)
