"""The job from start to end, as the leader runs it. `orders.py` says what each order means."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.preflight import NodeFacts, check_nodes
from orchestrator.diagnosis.restarts import SPOT_NOTICE_TIMEOUT, may_be_spot_interruption
from orchestrator.node import orders
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader import model_files
from orchestrator.node.leader.checkpoints.manager import CheckpointManager
from orchestrator.node.leader.coordinator import Coordinator, Stopped
from orchestrator.node.leader.training import TrainingLoop
from orchestrator.node.link.calls import Caller
from orchestrator.node.link.wire import Refused
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.log.console import Console
from orchestrator.node.model.folder import ModelListing
from orchestrator.node.outcome import Outcome
from orchestrator.node.system.clock import Clock


class Leader:
    """Takes all nodes through the job: set-up, `prepare`, training, `finalize`, the model, and the exit."""

    def __init__(self, config: NodeConfig, nodes: Coordinator, call: Caller, console: Console, clock: Clock) -> None:
        self._config = config
        self._plan = config.plan
        self._nodes = nodes
        self._call = call
        self._console = console
        self._clock = clock
        self._host = config.topology.host
        self._bugs = BugReporter(console, self._host)
        self._checkpoints: CheckpointManager | None = None

    async def lead(self, refusals: Mapping[str, Refused]) -> None:
        """Run the job, and end it in order whatever becomes of it."""
        try:
            await self._nodes.wait_for_joins(refusals)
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
        nodes = self._nodes
        facts = await nodes.gather(orders.SetUp())
        self._preflight(facts)
        inherited = (await nodes.gather(orders.OpenCheckpoints()))[self._host]
        nodes.attempt = replace(nodes.attempt, number=inherited.first_attempt)
        checkpoints = CheckpointManager(self._config, inherited, nodes, self._call, self._console, self._clock)
        self._checkpoints = checkpoints
        await nodes.gather(orders.Prepare())
        teardown_crash = None
        if await nodes.ask_leader(orders.RestoreResults()):
            self._console.info("training was done before the interruption, so the job goes on with finalize")
            self._console.event("resumed", checkpoint=".", at="finalize")
            await checkpoints.collect_after_training()
        else:
            teardown_crash = await TrainingLoop(
                self._config, facts, nodes, checkpoints, self._console, self._clock
            ).run()
            await self._after_training(checkpoints)
        if self._plan.finalize:
            await nodes.ask_leader(orders.Finalize())
        await self._collect_model(teardown_crash)

    def _preflight(self, facts: Mapping[str, NodeFacts]) -> None:
        failed, warnings = check_nodes(facts)
        if failed:
            raise JobFailure(failed)
        for warning in warnings:
            self._console.warn(warning)

    async def _after_training(self, checkpoints: CheckpointManager) -> None:
        """Bring the leader what `finalize` needs, and record that an interruption need not repeat the training."""
        models = await self._nodes.gather(orders.StopWorkers(training_is_done=True))
        files = await checkpoints.collect_after_training()
        # Shards on other nodes would be lost in an interruption, and only training can make them again.
        sharded = self._plan.model_from == "all" and any(model.files != [] for model in list(models.values())[1:])
        if self._plan.finalize and not sharded and not model_files.truncated(models, self._plan.model_from):
            checkpoints.state.trained = await self._nodes.ask_leader(orders.SaveResults(files))

    async def _collect_model(self, teardown_crash: Verdict | None) -> None:
        """Complete the model folders, and raise JobFailure if what they hold is no model."""
        order = orders.CollectArtifacts(strict=True)
        models = {self._host: await self._nodes.ask_leader(order)}
        # A node that was lost meanwhile fails the job, but only now that the model is safe.
        models |= await self._nodes.gather({host: order for host in self._config.topology.hosts if host != self._host})
        if verdict := model_files.model_failure(models, self._plan.model_from, teardown_crash):
            raise JobFailure(verdict, "training was done")
        if teardown_crash and (warning := model_files.doubtful(models, self._plan.model_from)):
            self._console.warn(warning)

    async def _after_failure(self, failure: JobFailure) -> Outcome:
        verdict = failure.verdict
        if may_be_spot_interruption(verdict, self._plan):
            self._console.info(f"{verdict.summary}; waiting for SageMaker, as this may be a spot interruption")
            await self._nodes.wait_for_stop(SPOT_NOTICE_TIMEOUT)
        if self._nodes.cluster.stopping:
            return Outcome("stopped")
        self._console.log_verdict(
            verdict, restart=False, reason=failure.reason, stalled_seconds=failure.stalled_seconds
        )
        return Outcome("failed", verdict)

    async def _end(self, outcome: Outcome) -> None:
        """Have all nodes place their files, and only then exit: SageMaker may end the others once one has failed."""
        nodes, topology, model_from = self._nodes, self._config.topology, self._plan.model_from
        completed, stopped = outcome.state == "completed", outcome.state == "stopped"
        stopped_at = self._clock.now() if stopped else None
        listed = await nodes.gather_best_effort(orders.StopWorkers(job_is_stopping=stopped), until_lost=completed)
        if not completed:
            if self._checkpoints:
                with self._bugs.shown("roll back partial saves"):
                    await self._checkpoints.roll_back_partial_saves()
            listed |= await nodes.gather_best_effort(orders.CollectArtifacts(strict=False))
        models = {host: listed.get(host, ModelListing()) for host in topology.hosts}
        with self._bugs.shown("check the model"):
            for warning in model_files.last_warnings(models, model_from, outcome, topology.publishes):
                self._console.warn(warning)
        if self._checkpoints:
            with self._bugs.shown("upload the last checkpoint"):
                await self._checkpoints.finish(completed, stopped_at)
        shares = model_files.assign_shares(models, model_from)
        shutdowns = {host: orders.Shutdown(outcome, share) for host, share in shares.items()}
        shut_down = await nodes.gather_best_effort(shutdowns, until_lost=completed)
        nodes.cluster.set_orders(dict.fromkeys({*shut_down, self._host}, orders.Exit()), nodes.attempt)
