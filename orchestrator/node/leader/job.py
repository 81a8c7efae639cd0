"""The job from start to end, as the leader conducts it. `work.py` has what each order means on a node."""

from collections.abc import Mapping
from typing import Any

from orchestrator.diagnosis.preflight import NodeFacts, check_nodes
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader import model_files
from orchestrator.node.leader.checkpoints.manager import CheckpointManager
from orchestrator.node.leader.coordinator import Coordinator, Stopped
from orchestrator.node.leader.training import TrainingLoop
from orchestrator.node.link.calls import Call
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.log.console import Console
from orchestrator.node.outcome import SPOT_TIMEOUT, Outcome
from orchestrator.node.system.clock import Clock


class Leader:
    def __init__(self, config: NodeConfig, command: Coordinator, call: Call, console: Console, clock: Clock) -> None:
        self._config = config
        self._plan = config.plan
        self._command = command
        self._call = call
        self._console = console
        self._clock = clock
        self._host = config.topology.host
        self._bugs = BugReporter(console, self._host)
        self._checkpoints: CheckpointManager | None = None

    async def lead(self, refusals: Mapping[str, str]) -> None:
        try:
            await self._command.wait_for_joins(refusals)
            await self._run_job()
            outcome = Outcome("completed")
        except Stopped:
            outcome = Outcome("stopped")
        except JobFailure as failure:
            outcome = await self._after_failure(failure)
        except Exception as error:  # the nodes must still place their models and upload their checkpoints
            verdict = self._bugs.verdict("lead the job", error)
            outcome = await self._after_failure(JobFailure(verdict, "the leader cannot go on"))
        await self._end(outcome)

    async def _run_job(self) -> None:
        ask, everyone = self._command.ask, self._command.everyone
        facts = self._preflight(await ask("set_up", everyone()))
        opened = (await ask("open_checkpoints", everyone()))[self._host]
        self._command.attempt = opened["first_attempt"]
        parts = self._console, self._clock
        checkpoints = self._checkpoints = CheckpointManager(self._config, opened, self._command, self._call, *parts)
        await ask("prepare", everyone())
        teardown = None
        if (await ask("recall", {self._host: {}}))[self._host]["trained"]:
            self._console.info("training was done before the interruption, so the job goes on with finalize")
            self._console.event("resumed", checkpoint=".", at="finalize")
            await checkpoints.gather()
        else:
            teardown = await TrainingLoop(self._config, facts, self._command, checkpoints, *parts).until_done()
            models = await ask("halt", everyone(trained=True))
            files = await checkpoints.gather()
            # Shards on other nodes would be lost in an interruption, and only training can make them again.
            sharded = self._plan.model_from == "all" and any(its["model"] != [] for its in list(models.values())[1:])
            if self._plan.finalize and not sharded and not model_files.cut_short(models, self._plan.model_from):
                checkpoints.state.trained = (await ask("remember", {self._host: {"files": files}}))[self._host][
                    "trained"
                ]
        if self._plan.finalize:
            await ask("finalize", {self._host: {}})
        models = await ask("publish", {self._host: {"strict": True}})
        # A node that was lost meanwhile fails the job, but only now that the model is safe.
        models |= await ask("publish", {host: {"strict": True} for host in everyone() if host != self._host})
        if verdict := model_files.model_failure(models, self._plan.model_from, teardown):
            raise JobFailure(verdict, "training was done")
        if teardown and (warning := model_files.doubtful(models, self._plan.model_from)):
            self._console.warn(warning)

    def _preflight(self, results: Mapping[str, dict[str, Any]]) -> dict[str, NodeFacts]:
        facts = {host: NodeFacts(**result) for host, result in results.items()}
        failed, warnings = check_nodes(facts)
        if failed:
            raise JobFailure(failed)
        for warning in warnings:
            self._console.warn(warning)
        return facts

    async def _after_failure(self, failure: JobFailure) -> Outcome:
        verdict = failure.verdict
        if verdict.cause == "node-lost" and self._plan.spot:
            self._console.info(f"{verdict.summary}; waiting for SageMaker, as this may be a spot interruption")
            await self._command.wait_for_stop(SPOT_TIMEOUT)
        if self._command.cluster.stopping:
            return Outcome("stopped")
        self._console.log_verdict(
            verdict, restart=False, reason=failure.reason, stalled_seconds=failure.stalled_seconds
        )
        return Outcome("failed", verdict)

    async def _end(self, outcome: Outcome) -> None:
        """No node exits before all have placed their files: SageMaker may end the others once one has failed."""
        tell, everyone = self._command.tell, self._command.everyone
        completed = outcome.state == "completed"
        stopped_at = self._clock.now() if outcome.state == "stopped" else None
        halted = await tell("halt", everyone(stop=outcome.state == "stopped"), completed)
        if not completed:
            if self._checkpoints:
                with self._bugs.shown("put the checkpoints in order"):
                    await self._checkpoints.put_in_order()
            halted.update(await tell("publish", everyone(strict=False)))
        topology, model_from = self._config.topology, self._plan.model_from
        models = {host: halted.get(host, {}) for host in topology.hosts}
        with self._bugs.shown("check the model"):
            for warning in model_files.last_warnings(models, model_from, outcome, topology.publishes):
                self._console.warn(warning)
        if self._checkpoints:
            with self._bugs.shown("upload the last checkpoint"):
                await self._checkpoints.finish(completed, stopped_at)
        parts = model_files.share_out(models, model_from)
        details = {host: {"outcome": outcome.to_dict(), **parts[host]} for host in models}
        settled = await tell("settle", details, completed)
        self._command.cluster.order("exit", self._command.attempt, {host: {} for host in {*settled, self._host}})
