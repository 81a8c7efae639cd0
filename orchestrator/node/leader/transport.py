"""The leader's search for a transport that works."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.contract.plan import Plan
from orchestrator.diagnosis.evidence import RankState, blame_nodes
from orchestrator.diagnosis.preflight import NodeFacts
from orchestrator.diagnosis.transports import TransportTestResult, left_to_try, locate_fault, transports
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.coordinator import Coordinator
from orchestrator.node.link.network import free_port
from orchestrator.node.log.console import Console


class NoTransport(JobFailure):
    """Every transport was tried, and failed."""


class TransportSearch:
    def __init__(
        self, plan: Plan, facts: Mapping[str, NodeFacts], command: Coordinator, console: Console, fallback: str = ""
    ) -> None:
        """`fallback` is the transport that an earlier container of this job ended up with."""
        self._ladder = transports(efa=any(its.efa for its in facts.values()), allow_gloo=plan.allow_gloo)
        self._default = self._ladder[0]
        del self._ladder[: next((index for index, each in enumerate(self._ladder) if each.name == fallback), 0)]
        if self.fallback:
            console.info(f"the job goes on with {self.fallback}, as it did before the interruption")
        self._backend = "nccl" if all(its.gpus for its in facts.values()) else "gloo"
        self._allow_gloo = plan.allow_gloo
        self._command = command
        self._console = console

    @property
    def fallback(self) -> str:
        return "" if self._ladder[0] is self._default else self._ladder[0].name

    def settings(self) -> dict[str, Any]:
        return {"variables": self._ladder[0].variables}

    async def find(self, ranks: Sequence[RankState] = ()) -> bool:
        """Whether the transport was changed."""
        self._backend = next((state.backend for state in ranks if state.backend), self._backend)
        fault = None
        while self._ladder:
            transport = self._ladder[0]
            details = self._command.everyone(port=free_port(), backend=self._backend, **self.settings())
            results = await self._command.ask("test_transport", details)
            await self._command.ask("halt", self._command.everyone())
            trials = {
                host: [TransportTestResult(**trial) for trial in result["trials"]] for host, result in results.items()
            }
            found = locate_fault(trials)
            speed = (
                None if found else round(min(trial.gigabytes_per_second for its in trials.values() for trial in its), 3)
            )
            self._console.info(f"transport test, {transport.name}: {found.summary if found else f'{speed} GB/s'}")
            self._console.event("transport", setting=transport.name, works=not found, gigabytes_per_second=speed)
            if not found:
                if fault:
                    summary = f"{fault.summary}. THE JOB NOW RUNS WITH {transport.name}: {transport.cost}"
                    self._console.warn(blame_nodes("transport-fallback", fault.nodes, summary))
                return fault is not None
            fault = fault or found
            self._ladder = left_to_try(self._ladder, trials)
        assert fault
        hint = "" if self._allow_gloo or self._backend != "nccl" else "; `transport: {allow_gloo: true}` would try Gloo"
        raise NoTransport(fault, f"no transport works{hint}")
