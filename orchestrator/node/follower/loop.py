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
from orchestrator.diagnosis.restarts import SPOT_NOTICE_TIMEOUT
from orchestrator.diagnosis.silence import JOIN_TIMEOUT, Contact
from orchestrator.node import orders
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.link.calls import Call
from orchestrator.node.link.codec import pack
from orchestrator.node.link.wire import HEARTBEAT, describe
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.log.console import Console
from orchestrator.node.messages import NodeReport, NumberedOrder
from orchestrator.node.model.folder import ModelShare
from orchestrator.node.orders import Order
from orchestrator.node.outcome import Outcome
from orchestrator.node.system.clock import Clock, Wakeup, cancel

_OWN_ORDER = -1  # no leader's number, so that a late report on it is not taken for an answer


class Work(Protocol):
    """What does the work on a node: `NodeWork`, or a stand-in in a simulation."""

    on_change: Callable[[], None]

    async def carry_out(self, order: Order[Any], attempt: AttemptConfig) -> object: ...

    async def answer(self, call: Call[Any]) -> object: ...

    def ranks(self, inspect: bool) -> list[RankState]: ...

    def begin_stop(self) -> None: ...


class Follower:
    """Runs the node's current order, and keeps its report up to date. `session.py` carries both."""

    def __init__(
        self,
        config: NodeConfig,
        work: Work,
        console: Console,
        clock: Clock,
        blame_lost: Callable[[list[str], bool], Verdict],
    ) -> None:
        self.report = NodeReport()
        self.send_now: Callable[[], None] = lambda: None  # sends the report; `session.py` sets it
        self._config = config
        self._work = work
        self._console = console
        self._clock = clock
        self._blame_lost = blame_lost
        self._bugs = BugReporter(console, config.topology.host)
        self._bug: Exception | None = None
        self._wakeup = Wakeup()
        self._received = NumberedOrder()
        self._attempt = AttemptConfig(hang_timeout=config.plan.hang_timeout)
        self._task: asyncio.Task[None] | None = None
        self._outcome: Outcome | None = None  # once the node is shutting down
        self._stopping = False
        self._joined = False
        self._heard_at = clock.now()
        self._leader_closed = False
        self._link_error: BaseException = EOFError()
        work.on_change = self._wakeup.set  # so that a rank's exit is reported at once, not at the next heartbeat

    def on_message(self, order: NumberedOrder | None) -> None:
        """Take in the leader's order, or with None its heartbeat."""
        if order and order.number >= self._received.number and order != self._received:
            self._received = order
            self._wakeup.set()
        self._joined, self._heard_at, self._leader_closed = True, self._clock.now(), False

    def on_link_error(self, error: BaseException, closed: bool) -> None:
        """Note why the leader cannot be reached. `closed` means that its agent is gone, and not merely silent."""
        self._link_error, self._leader_closed = error, closed

    def stop(self) -> None:
        """Handle SIGTERM: pass it on to what is running, and tell the leader."""
        self._stopping = True
        if not self._outcome:
            self._work.begin_stop()
        self._wakeup.set()

    def give_up(self, bug: Exception) -> None:
        """End this node alone, as a bug means that no more orders will come."""
        self._bug = bug
        self._wakeup.set()

    async def follow(self) -> Outcome:
        """Follow orders until the job has ended on this node."""
        try:
            return await self._follow_orders()
        except Exception as error:
            return await self._end_after_bug(error)

    async def _follow_orders(self) -> Outcome:
        while True:
            if self._bug:
                raise self._bug
            received = self._received
            if isinstance(received.order, orders.Exit) and self._outcome:
                return self._outcome
            if received.number != self.report.order_number:
                await self._switch_to(received)
            is_training = isinstance(received.order, orders.StartWorkers)
            self._update_report(ranks=self._work.ranks(received.inspect) if is_training else [])
            if self._leader_is_lost():
                return await self._end_alone()
            await self._wakeup.wait(HEARTBEAT)

    async def _switch_to(self, numbered: NumberedOrder) -> None:
        await cancel(self._task)
        order, self._attempt = numbered.order, numbered.attempt
        self.report = NodeReport(self.report.serial + 1, numbered.number, stopping=self._stopping)
        self._console.label_attempt(self._attempt.number)
        if isinstance(order, orders.Shutdown):
            self._outcome = order.outcome
        if not self._stopping or isinstance(order, orders.ENDING_ORDERS):
            self._task = asyncio.create_task(self._carry_out(order))

    async def _carry_out(self, order: Order[Any]) -> None:
        try:
            self._update_report(done=True, result=pack(await self._work.carry_out(order, self._attempt)))
        except JobFailure as failure:
            self._update_report(failure=failure.verdict)
        except OSError as error:
            host, full = self._config.topology.host, error.errno in (errno.ENOSPC, errno.EDQUOT)
            summary = f"{host}: the agent could not {_task_of(order)}: {type(error).__name__}: {error}"
            verdict = blame_nodes("disk-full" if full else "unknown", [host], self._console.redact(summary))
            self._update_report(failure=verdict)
        except Exception as error:  # whatever happens, the other nodes must hear of it
            self._update_report(failure=self._bugs.verdict(_task_of(order), error))

    def _update_report(self, **changes: Any) -> None:
        report = replace(self.report, stopping=self._stopping, **changes)
        if report != self.report:
            self.report = replace(report, serial=report.serial + 1)
        self.send_now()

    def _leader_is_lost(self) -> bool:
        contact = Contact(self._clock.now() - self._heard_at, self._leader_closed)
        if self._stopping or self._outcome:
            return contact.is_out_of_reach
        if not self._joined:
            return contact.silent_for >= JOIN_TIMEOUT
        ranks_work = any(state.working for state in self.report.ranks)
        contact = replace(contact, silent_for=contact.silent_for - SPOT_NOTICE_TIMEOUT * self._config.plan.spot)
        return contact.is_lost(self._attempt.hang_timeout, ranks_work)

    async def _end_alone(self) -> Outcome:
        outcome = self._outcome or (Outcome("stopped") if self._stopping else Outcome("failed", self._own_verdict()))
        if not self._outcome:
            if outcome.verdict:
                self._console.log_verdict(outcome.verdict, restart=False, reason="the leader is out of reach")
            await self._switch_to(NumberedOrder(_OWN_ORDER, self._own_shutdown(outcome), self._attempt))
        if self._task:
            await self._task
        return outcome

    async def _end_after_bug(self, bug: Exception) -> Outcome:
        """Place this node's model without a word to the others, as the bug may lie in the link."""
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
        stop_workers = orders.StopWorkers(job_is_stopping=self._stopping)
        for order in (stop_workers, orders.CollectArtifacts(strict=False), self._own_shutdown(outcome)):
            with self._bugs.shown(_task_of(order)):
                await self._work.carry_out(order, self._attempt)
        return outcome

    def _own_shutdown(self, outcome: Outcome) -> orders.Shutdown:
        keeps_model = self._config.topology.is_leader or self._config.plan.model_from == "all"
        return orders.Shutdown(outcome, ModelShare(keep=None if keeps_model else []))

    def _own_verdict(self) -> Verdict:
        leader, host = self._config.topology.leader, self._config.topology.host
        if self._joined:
            return self._blame_lost([leader], self._leader_closed)
        cause = "host-unresolved" if isinstance(self._link_error, socket.gaierror) else "rendezvous-timeout"
        summary = f"{leader} could not be reached from {host} in 15 minutes: {describe(self._link_error)}"
        return blame_nodes(cause, [leader], summary)


def _task_of(order: Order[Any]) -> str:
    return f"carry out {type(order).__name__}"
