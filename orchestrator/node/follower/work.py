"""What each of the leader's orders means on a node. An order may be cancelled, or skipped, in favour of `halt`."""

import asyncio
import hashlib
import json
import math
import os
import socket
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from orchestrator.contract.commands import parse_train
from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.preflight import NodeFacts
from orchestrator.diagnosis.silence import JOIN_TIMEOUT
from orchestrator.node.checkpoints.store import NodeCheckpoints
from orchestrator.node.config.hyperparameters import as_yaml
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import failure
from orchestrator.node.follower.steps import Steps, code_hash
from orchestrator.node.follower.usage import Usage
from orchestrator.node.link import wire
from orchestrator.node.link.network import addresses_of, free_port
from orchestrator.node.log.console import Console
from orchestrator.node.messages import Order
from orchestrator.node.model.folder import ModelFolder
from orchestrator.node.outcome import Outcome
from orchestrator.node.rank.local_ranks import LocalRanks
from orchestrator.node.system import hardware
from orchestrator.node.system.clock import Clock
from orchestrator.node.system.processes import ProcessManager
from orchestrator.node.system.programs import torch_version

STOP_GRACE = 100.0  # of SageMaker's 120 seconds
_UPLOAD_GRACE = 14.0
_FAILURE_GRACE = 3.0
_NEIGHBOUR_TIMEOUT = 30.0

Result = dict[str, Any]


class NodeWork:
    def __init__(
        self, config: NodeConfig, children: ProcessManager, console: Console, clock: Clock, connector: wire.Connector
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.checkpoints = NodeCheckpoints(config, children, console, connector)
        self.checkpoints.is_too_late = lambda: clock.now() > (self._stop_deadline or math.inf) + _UPLOAD_GRACE
        self.local_ranks = LocalRanks(config, children, console, clock, self._note_ending)
        self.usage = Usage(config, children, console)
        self._config = config
        self._plan = config.plan
        self._layout = config.layout
        self._host = config.topology.host
        self._console = console
        self._clock = clock
        self._connector = connector
        self._steps = Steps(config, children, console)
        self._phase = ""
        self._port = free_port()
        self._stop_deadline: float | None = None
        self._model = ModelFolder(config, console)

    async def carry_out(self, order: Order) -> Result:
        result: Result | None = await getattr(self, f"_do_{order.action}")(**order.details)
        return result or {}

    async def answer(self, verb: str, details: dict[str, Any]) -> Result:
        return await self.checkpoints.answer(verb, details)

    def ranks(self, inspect: bool) -> list[RankState]:
        if self.local_ranks.attempt:
            self.local_ranks.attempt.inspect = inspect
        return self.local_ranks.states()

    def begin_stop(self) -> None:
        if self._stop_deadline is None:
            self._stop_deadline = self._clock.now() + STOP_GRACE
            self.enter("stopping")
            self._console.info(f"stopping: what is running gets SIGTERM, and {STOP_GRACE:.0f} s to save")
            self._terminate()

    def enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._console.event("phase", phase=phase)

    async def _do_set_up(self) -> Result:
        await asyncio.gather(self._steps.unpack_source(), self._steps.read_secrets(), self._check_neighbour())
        self._config.hyperparameters_file.write_text(as_yaml(self._config.hyperparameters))
        for step in (self._plan.prepare, self._plan.train, self._plan.finalize, self._plan.artifacts):
            self._config.fill(step)  # a mistake in a late step should not wait until training is done
        if command := self._steps.requirements_command():
            # A container is its own environment, even where its Python is the system's.
            await self._run_step("requirements", command, PIP_BREAK_SYSTEM_PACKAGES="1", UV_BREAK_SYSTEM_PACKAGES="1")
        if not (torch := torch_version()):
            raise failure(
                "launch-failed", self._host, "torch is not installed", "Use an image with torch 2.2 or newer."
            )
        folders = (self._layout.model, self._layout.output, self._layout.checkpoints, self._config.scratch)
        free = {str(folder): room for folder in folders if (room := hardware.free_bytes(folder)) is not None}
        shm, gpus = hardware.free_bytes("/dev/shm"), len(self._config.gpus)
        facts = NodeFacts(gpus, self._config.procs, torch, code_hash(self._config), hardware.has_efa(), shm, free)
        return asdict(replace(facts, free_for_code=self._free_for_code()))

    async def _do_prepare(self) -> None:
        if self._plan.prepare:
            await self._run_step("prepare", self._config.fill(self._plan.prepare))
        self.local_ranks.note_servers()
        self.local_ranks.start_standby()
        self.enter("waiting")

    async def _do_open_checkpoints(self) -> Result:
        if self._plan.checkpoint_sync == "agent":
            self.enter("restoring")
        return await self.checkpoints.open()

    async def _do_recall(self) -> Result:
        return {"trained": await asyncio.to_thread(self.checkpoints.recover_trained, self._training_hash())}

    async def _do_survey(self) -> Result:
        return await self.checkpoints.survey()

    async def _do_restore(self, for_training: bool, **details: Any) -> Result:
        if for_training:
            self.local_ranks.start_standby()
            if self._model.has_trained:
                self.enter("restarting")
                await asyncio.to_thread(self._model.set_aside)
            if details["lacking"]:
                self.enter("restoring")
        return await self.checkpoints.restore(**details)

    async def _do_train(self, checkpoint: str, **details: Any) -> None:
        self.enter("training")
        words = self._config.fill(self._plan.train)
        if checkpoint and self._plan.resume_from:
            words += self._config.fill(self._plan.resume_args, checkpoint=str(self._layout.checkpoints / checkpoint))
        self._port = details["port"]
        self._model.begin_attempt()
        self.checkpoints.watch()
        await self.local_ranks.train(parse_train(words), self._console.attempt, details)

    async def _do_test_transport(self, **details: Any) -> Result:
        self.enter("transport")
        return {"trials": await self.local_ranks.test_transport(self._console.attempt, details)}

    async def _do_halt(self, stop: bool = False, trained: bool = False, everything: bool = False) -> Result:
        if stop:
            self.begin_stop()
        if self._stop_deadline is None and self._is_running():
            await self.checkpoints.let_saves_finish()
        self._terminate()
        short_deadline = self._clock.now() + _FAILURE_GRACE
        while self._is_running() and self._clock.now() < (self._stop_deadline or short_deadline):
            await asyncio.sleep(0.01)
        if self._stop_deadline and self._is_running():
            self._console.info(f"what has not exited {STOP_GRACE:.0f} s after SIGTERM is killed now")
        if ranks := self.local_ranks.states():
            await self.usage.report_now(ranks)
        self._model.note_open_files()
        if self.local_ranks.attempt:
            self.checkpoints.note_signal()
        survivors = await self.local_ranks.end(everything)
        self.checkpoints.stop_watching(ranks)
        if survivors:
            what = f"process {survivors[0]} does not end, even on SIGKILL"
            raise failure("gpu-fault" if self._config.gpus else "unknown", self._host, what)
        if trained:
            self.enter("waiting")
            await asyncio.to_thread(self._model.bring_back, finished=True)
        return await asyncio.to_thread(self._model.listing)

    async def _do_remember(self, files: list[str]) -> Result:
        return {"trained": await asyncio.to_thread(self.checkpoints.record_trained, self._training_hash(), files)}

    async def _do_finalize(self) -> None:
        await self._run_step("finalize", self._config.fill(self._plan.finalize))

    async def _do_publish(self, strict: bool) -> Result:
        if self._config.topology.is_leader:
            self.enter("artifacts")
        return await asyncio.to_thread(self._model.publish, strict)

    async def _do_settle(self, outcome: dict[str, Any], keep: list[str] | None, drop: list[str]) -> None:
        try:
            await self._do_halt(stop=outcome["state"] == "stopped", everything=True)
            await asyncio.to_thread(self._steps.finish_output)
            self.usage.judge_gpus()
            keep = keep if self._config.topology.publishes else []
            self._console.move_event_file(await asyncio.to_thread(self._model.settle, keep, drop))
            await self.checkpoints.close()
        except OSError as error:
            self._console.info(f"some results could not be moved, and stay where they are: {error}")
        finally:
            Outcome.from_dict(outcome).declare(self._layout, self._console)

    async def _run_step(self, name: str, words: list[str], **defaults: str) -> None:
        self.enter(name)
        await self._steps.run(name, words, defaults | self._config.environment(self._console.attempt, self._port))

    async def _check_neighbour(self) -> None:
        """Every node has reached the leader; ranks also need to reach each other."""
        topology = self._config.topology
        neighbour = topology.hosts[(topology.node_rank + 1) % len(topology.hosts)]
        began = self._clock.now()
        while neighbour != self._host:
            try:
                (await self._connector.connect(neighbour, "check"))[0].close()
                break
            except wire.BROKEN as error:
                unresolved = isinstance(error, socket.gaierror) or "resolve" in str(error)
                if self._clock.now() - began > (JOIN_TIMEOUT if unresolved else _NEIGHBOUR_TIMEOUT):
                    what = f"no answer to {self._host} on {topology.interface}: {wire.describe(error)}"
                    raise failure("host-unresolved" if unresolved else "rendezvous-timeout", neighbour, what) from None
                await asyncio.sleep(0.2)
        names = {name for name, _ in topology.endpoints.values()}
        self.local_ranks.peers = await asyncio.to_thread(
            lambda: {address for name in names for address in addresses_of(name)}
        )

    def _free_for_code(self) -> dict[str, int]:
        """Nothing for a folder that is read-only, as no script writes there."""
        folder = self._config.folder
        room = hardware.free_bytes(folder) if os.access(folder, os.W_OK) else None
        return {} if room is None else {str(folder): room}

    def _note_ending(self) -> None:
        # After SIGTERM, a script may save and then exit with any code.
        is_stopping, states = self._stop_deadline is not None, self.local_ranks.states()
        self.checkpoints.note_ending(any((s.exit_code or 0) < 0 or (s.cause and not is_stopping) for s in states))
        self.on_change()

    def _is_running(self) -> bool:
        return self._steps.running or bool(self.local_ranks.attempt and self.local_ranks.attempt.running)

    def _terminate(self) -> None:
        self._model.note_open_files()
        self._steps.terminate()
        if self.local_ranks.attempt:
            self.checkpoints.note_signal()
            self.local_ranks.attempt.terminate()

    def _training_hash(self) -> str:
        parameters = {name: parameter.text for name, parameter in self._config.hyperparameters.items()}
        text = json.dumps([code_hash(self._config), parameters], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]
