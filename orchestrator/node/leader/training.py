"""The leader's loop over attempts: agree on a checkpoint, watch the ranks, and restart when that can help."""

from collections.abc import Mapping, Sequence

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.hang_detector import HangDetector, WatchResult
from orchestrator.diagnosis.preflight import NodeFacts
from orchestrator.diagnosis.restarts import Decision, RestartPolicy
from orchestrator.diagnosis.transports import suspects_transport
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.checkpoints.manager import CheckpointManager
from orchestrator.node.leader.checkpoints.resuming import Resuming
from orchestrator.node.leader.coordinator import Coordinator
from orchestrator.node.leader.transport import NoTransport, TransportSearch
from orchestrator.node.link.network import free_ports
from orchestrator.node.log.console import Console
from orchestrator.node.system.clock import Clock

_MAY_BE_THE_CHECKPOINT = ("user-exception", "native-crash")
_PORTS_FOR_A_SCRIPT = 5  # one for its launcher, and the rest in turn for the ranks of each launch


class TrainingLoop:
    def __init__(
        self,
        config: NodeConfig,
        facts: Mapping[str, NodeFacts],
        command: Coordinator,
        checkpoints: CheckpointManager,
        console: Console,
        clock: Clock,
    ) -> None:
        self._plan = plan = config.plan
        self._command = command
        self._console = console
        self._clock = clock
        self._state = checkpoints.state  # so that a new container need not learn the same again
        self._workers = len(facts) * config.workers
        self._hang_timeout = self._state.hang_timeout or plan.hang_timeout
        self._policy = RestartPolicy(plan.restarts)
        self._transport = TransportSearch(plan, facts, command, console, self._state.transport)
        self._resuming = Resuming(checkpoints, plan.resume_from, console)

    async def until_done(self) -> Verdict | None:
        """Returns the warning about ranks that crashed or hung on their way out, if any did."""
        await self._resuming.choose_first()
        if self._plan.test_transport_first:
            await self._transport.find()
        while True:
            self._state.transport = self._transport.fallback
            await self._resuming.restore()
            began = self._clock.now()
            result = await self._watch_attempt(self._resuming.choice.manifest.name)
            if not result.verdict:
                return next((each for each in result.warnings if each.cause == "teardown-crash"), None)
            await self._recover(result, result.verdict, worked=self._clock.now() - began)
            self._command.attempt += 1

    async def _watch_attempt(self, checkpoint: str) -> WatchResult:
        command, cluster = self._command, self._command.cluster
        port, *others = free_ports(1 + _PORTS_FOR_A_SCRIPT * (self._plan.launcher == "script"))
        details = command.everyone(port=port, checkpoint=checkpoint, ports=others, **self._transport.settings())
        command.give("train", details)
        watch = HangDetector(self._workers, self._hang_timeout, command.lost_verdict, self._clock.now())
        while True:
            command.check_for_stop()
            if failed := next(filter(None, (member.current.failure for member in cluster.members.values())), None):
                return WatchResult(verdict=failed)
            result = watch.check(cluster.ranks(), cluster.contacts(), self._clock.now())
            self._announce(result)
            if result.done or result.verdict:
                return result
            cluster.ask_to_inspect(result.inspect)
            await cluster.wakeup.wait(result.check_again_in)

    async def _recover(self, result: WatchResult, verdict: Verdict, worked: float) -> None:
        """Chooses the checkpoint for the next attempt, or raises JobFailure if there is to be none."""
        stalled = result.stall.lost_seconds if result.stall else 0
        if verdict.cause == "node-lost":
            raise JobFailure(verdict, "a lost node cannot be restarted from inside the job", stalled)
        ranks = self._command.cluster.ranks()
        try:
            await self._command.ask("halt", self._command.everyone())
            decision = await self._decide(verdict, ranks, worked)
            if self._plan.restarts and suspects_transport(verdict, ranks):
                self._console.print_verdict("verdict", verdict)  # the tests can take minutes
                self._console.info("it was the first collective, so the transport is tested before a restart")
                if await self._transport.find(ranks):
                    decision = Decision(True, "another transport works")
        except JobFailure as second:
            if second.verdict.cause == "node-lost" or isinstance(second, NoTransport):
                raise
            raise JobFailure(verdict, f"then {second.verdict.summary}", stalled) from None
        if not decision.restart:
            raise JobFailure(verdict, decision.reason, stalled)
        self._resuming.check_not_lost(verdict, stalled)
        self._console.log_verdict(verdict, restart=True, reason=decision.reason, stalled_seconds=stalled)
        if result.stall and result.stall.strength == "suspicion" and self._hang_timeout:
            self._state.hang_timeout = self._hang_timeout = 2 * self._hang_timeout  # in case the pause was honest

    async def _decide(self, verdict: Verdict, ranks: Sequence[RankState], worked: float) -> Decision:
        line = next((state.line for state in ranks if state.rank in verdict.ranks), "")
        is_repeat = self._policy.is_repeat(verdict, line)
        decision = self._policy.decide(verdict, line, await self._resuming.choose_next(), worked)
        may_go_back = self._plan.restarts and self._plan.checkpoint_guard and verdict.cause in _MAY_BE_THE_CHECKPOINT
        if may_go_back and not is_repeat and (reason := await self._resuming.go_back(verdict, ranks)):
            return Decision(True, reason)
        return decision

    def _announce(self, result: WatchResult) -> None:
        for warning in result.warnings:
            self._console.warn(warning)
        if result.cleared:
            self._console.info("the ranks are moving again")
            self._console.event("cleared")
        if finding := result.notice:
            suspicious, verdict = finding.strength != "work", finding.verdict
            self._console.print_verdict("suspected hang" if suspicious else "notice", verdict)
            seconds = finding.lost_seconds
            self._console.event("notice", verdict=verdict.to_dict(), stalled_seconds=seconds, suspicious=suspicious)
