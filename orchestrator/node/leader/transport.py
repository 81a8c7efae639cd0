"""The leader's search for a transport that works."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.contract.plan import Plan
from orchestrator.diagnosis.evidence import RankState, blame_nodes
from orchestrator.diagnosis.preflight import NodeFacts
from orchestrator.diagnosis.transports import TransportTestResult, left_to_try, locate_fault, transports
from orchestrator.node import orders
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.coordinator import Coordinator
from orchestrator.node.link.network import free_port
from orchestrator.node.log.console import Console


class NoTransport(JobFailure):
    """Every transport was tried, and failed."""


class TransportSearch:
    """Holds the transport in use, and falls back to a slower one when a test all-reduce fails on it."""

    def __init__(
        self, plan: Plan, facts: Mapping[str, NodeFacts], nodes: Coordinator, console: Console, fallback: str = ""
    ) -> None:
        """`fallback` is the transport that an earlier container of this job ended up with."""
        # The first is in use, and the rest are still to try.
        self._options = transports(efa=any(node.efa for node in facts.values()), allow_gloo=plan.allow_gloo)
        self._default = self._options[0]
        del self._options[: next((index for index, option in enumerate(self._options) if option.name == fallback), 0)]
        if self.fallback:
            console.info(f"the job goes on with {self.fallback}, as it did before the interruption")
        self._backend = "nccl" if all(node.gpus for node in facts.values()) else "gloo"
        self._allow_gloo = plan.allow_gloo
        self._nodes = nodes
        self._console = console

    @property
    def fallback(self) -> str:
        """The name of the transport in use, or nothing for the default."""
        return "" if self._options[0] is self._default else self._options[0].name

    @property
    def variables(self) -> dict[str, str]:
        return self._options[0].variables

    async def find(self, ranks: Sequence[RankState] = ()) -> bool:
        """Test the transports in turn until one works, and return whether it is another. Raises NoTransport."""
        self._backend = next((state.backend for state in ranks if state.backend), self._backend)
        first_fault = None
        while self._options:
            transport = self._options[0]
            results = await self._test()
            fault = locate_fault(results)
            speeds = (result.gigabytes_per_second for of_node in results.values() for result in of_node)
            speed = None if fault else round(min(speeds), 3)
            self._console.info(f"transport test, {transport.name}: {fault.summary if fault else f'{speed} GB/s'}")
            self._console.event("transport", setting=transport.name, works=not fault, gigabytes_per_second=speed)
            if not fault:
                if first_fault:
                    summary = f"{first_fault.summary}. THE JOB NOW RUNS WITH {transport.name}: {transport.cost}"
                    self._console.warn(blame_nodes("transport-fallback", first_fault.nodes, summary))
                return first_fault is not None
            first_fault = first_fault or fault
            self._options = left_to_try(self._options, results)
        assert first_fault
        hint = "" if self._allow_gloo or self._backend != "nccl" else "; `transport: {allow_gloo: true}` would try Gloo"
        raise NoTransport(first_fault, f"no transport works{hint}")

    async def _test(self) -> dict[str, list[TransportTestResult]]:
        nodes = self._nodes
        nodes.attempt = replace(
            nodes.attempt, master_port=free_port(), launcher_ports=[], transport_variables=self.variables
        )
        results = await nodes.gather(orders.CheckTransport(self._backend))
        await nodes.gather(orders.StopWorkers())
        return results
