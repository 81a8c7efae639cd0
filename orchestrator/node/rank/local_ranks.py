"""This node's ranks across attempts, with a torchrun kept ready for the next."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Collection
from typing import Any

from orchestrator.contract.commands import TrainCommand
from orchestrator.diagnosis.evidence import RankState
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.link.wire import HEARTBEAT
from orchestrator.node.log.console import Console
from orchestrator.node.rank.torchrun import Torchrun, place_script
from orchestrator.node.rank.worker_group import WorkerGroup
from orchestrator.node.system.clock import Clock
from orchestrator.node.system.processes import ProcessManager, descendants

_TEST_START_TIMEOUT = 120.0
_TEST_STAGE_TIMEOUT = 15.0
_TEST_PAIR_TIMEOUT = 8.0  # the nodes take turns with the leader
_SPARE_AT_THE_LATEST = 60.0


class LocalRanks:
    def __init__(
        self,
        config: NodeConfig,
        children: ProcessManager,
        console: Console,
        clock: Clock,
        on_ending: Callable[[], None],
    ) -> None:
        self.attempt: WorkerGroup | None = None
        self.peers: Collection[str] = ()  # the addresses of the job's nodes
        self._config = config
        self._children = children
        self._console = console
        self._clock = clock
        self._on_ending = on_ending
        self._spare: Torchrun | None = None
        self._from_before: set[int] = set()

    def states(self) -> list[RankState]:
        return self.attempt.states() if self.attempt else []

    def start_standby(self, in_idle_time: bool = False) -> Torchrun:
        if not self._spare or self._spare.child.exited.done():
            self._spare = Torchrun(self._config, self._children, self._console, in_idle_time)
        return self._spare

    def note_servers(self) -> None:
        """What `prepare` has left running lives through restarts."""
        self._from_before = set(descendants(os.getpid(), self._spare_pids()))

    async def train(self, command: TrainCommand, number: int, details: dict[str, Any]) -> None:
        """Runs until it is cancelled, as only the leader can tell when training is over."""
        attempt = self._begin(number, is_test=False)
        await self._start(attempt, command, details)
        began = self._clock.now()
        while True:
            await asyncio.sleep(HEARTBEAT)
            await attempt.sample(self._spare_pids(), self.peers)
            # Not sooner, or its imports would compete with those of the ranks.
            settled = attempt.stepping or self._clock.now() - began > _SPARE_AT_THE_LATEST
            if settled and self._config.plan.restarts and not self._spare:
                self.start_standby(in_idle_time=True)

    async def test_transport(self, number: int, details: dict[str, Any]) -> list[dict[str, Any]]:
        """How far each rank got."""
        attempt = self._begin(number, is_test=True)
        script = place_script("transport_check.py", attempt.folder)
        await self._start(attempt, TrainCommand("script", str(script), [details["backend"]], []), details)
        stages: list[dict[str, Any]] = []
        moved_at = self._clock.now()
        while True:
            await asyncio.sleep(0.1)
            if (now_at := self._stages(attempt)) != stages:
                stages, moved_at = now_at, self._clock.now()
            states = attempt.states()
            starting = any(stage.get("stage", "start") == "start" for stage in stages)
            patience = (
                _TEST_START_TIMEOUT
                if starting
                else _TEST_STAGE_TIMEOUT + _TEST_PAIR_TIMEOUT * len(self._config.topology.hosts)
            )
            over = all(stage.get("stage") == "done" for stage in stages) or any(state.cause for state in states)
            if over or self._clock.now() - moved_at > patience:
                errors = {state.rank % len(stages): {"cause": state.cause, "error": state.error} for state in states}
                return [{**stage, **errors.get(local_rank, {})} for local_rank, stage in enumerate(stages)]

    async def end(self, everything: bool) -> list[int]:
        """Kills what is left, and returns the processes that would not die."""
        survivors = await self._children.kill_all(
            lambda: () if everything else {*self._from_before, *self._spare_pids()}
        )
        if attempt := self.attempt:
            await attempt.close(self._config.layout.output / "stacks" / f"attempt-{attempt.number}")
            self.attempt = None
        return survivors

    def _begin(self, number: int, is_test: bool) -> WorkerGroup:
        torchrun, self._spare = self.start_standby(), None
        parts = self._config, self._children, self._console, self._clock
        self.attempt = WorkerGroup(*parts, torchrun, self._on_ending, number, is_test)
        return self.attempt

    async def _start(self, attempt: WorkerGroup, command: TrainCommand, details: dict[str, Any]) -> None:
        environment = self._config.environment(attempt.number, details["port"])
        defaults = {"OMP_NUM_THREADS": "1"} if self._config.procs > 1 else {}  # as torchrun would, less its banner
        variables = {**defaults, **environment, **details["variables"]}
        await attempt.start(command, variables, details["port"], details.get("ports", []))

    def _spare_pids(self) -> list[int]:
        return [*self._children.own, *([self._spare.child.process.pid] if self._spare else ())]

    def _stages(self, attempt: WorkerGroup) -> list[dict[str, Any]]:
        stages: list[dict[str, Any]] = [{} for _ in range(self._config.procs)]
        for local_rank, stage in enumerate(stages):
            with contextlib.suppress(FileNotFoundError):
                stage.update(json.loads((attempt.folder / f"stage-{local_rank}").read_bytes()))
        return stages
