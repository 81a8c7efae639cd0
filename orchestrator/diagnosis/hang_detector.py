"""The watch over one attempt: from successive looks at all ranks to notices, warnings and an end.

It holds what it saw before, but has no I/O and no clock.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.contract.durations import format_duration
from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis import exits
from orchestrator.diagnosis.efficiency import StragglerDetector, no_process_group
from orchestrator.diagnosis.evidence import RankState, blame, blame_nodes, who
from orchestrator.diagnosis.launchers import launch_warnings, with_launcher_conflict
from orchestrator.diagnosis.silence import MAX_HEARTBEAT_TIMEOUT, Contact, heartbeat_timeout
from orchestrator.diagnosis.size_mismatch import blame_size_mismatch
from orchestrator.diagnosis.stalls import Stall, find_stall

GATHER_CRASHES_FOR = 0.1  # for ranks that fail alike to be named together
FIRST_ERROR_TIMEOUT = 6.0  # for the first error to arrive after its echoes
_LAST_POSITIONS_TIMEOUT = 4.0  # for the others to fail too, and tell what they had called
PROOF_HOLDS_FOR = 2.0  # over two samples, which come a second apart
INSPECT_AFTER = 4.0
REPORT_SUSPICION_AFTER = 7.0
REPORT_WORK_AFTER = 12.0
REPORT_IDLE_AFTER = 20.0
# Where a healthy job can look the same as a hung one.
SUSPECT_POSSIBLE_WORK_AFTER, END_POSSIBLE_WORK_AFTER = 60.0, 120.0
EXPECT_RANKS_AFTER = 180.0  # the first import of torch on a new instance can be very slow
EXPECT_A_GROUP_AFTER = 600.0


@dataclass
class WatchResult:
    """What to do and to say after one look."""

    done: bool = False
    verdict: Verdict | None = None
    stall: Stall | None = None  # behind a verdict on a stall
    notice: Stall | None = None
    cleared: bool = False
    warnings: list[Verdict] = field(default_factory=list)
    inspect: bool = False  # whether agents should read their ranks' full records and stacks
    check_again_in: float = 1.0


class HangDetector:
    """Judges one attempt, a look at a time."""

    def __init__(
        self, world_size: int, hang_timeout: float | None, lost: Callable[[list[str]], Verdict], now: float
    ) -> None:
        """`world_size` counts what our own torchrun starts. A script's launcher may make more ranks of each."""
        self._world_size = world_size
        self._hang_timeout = hang_timeout
        self._lost = lost
        self._began = self._suspect_from = now
        self._exited = 0
        self._all_finished_at = float("inf")
        self._crashed_at: dict[tuple[str, int], float] = {}
        self._finished_first: set[int] = set()
        self._proof: tuple[Verdict, float] | None = None
        self._stall: Stall | None = None
        self._noticed: set[tuple[str, str, tuple[int, ...], bool]] = set()
        self._notice_is_open = False
        self._report_idle_after = REPORT_IDLE_AFTER
        self._warned: set[str] = set()
        self._stragglers = StragglerDetector()

    def check(self, ranks: Sequence[RankState], contacts: Mapping[str, Contact], now: float) -> WatchResult:
        result = self._judge(ranks, contacts, now)
        if result.verdict:
            result.verdict = with_launcher_conflict(result.verdict, ranks)
        warnings = [*result.warnings, *launch_warnings(ranks, self._world_size // max(len(contacts), 1))]
        result.warnings = list(
            {warning.cause: warning for warning in warnings if warning.cause not in self._warned}.values()
        )
        self._warned.update(warning.cause for warning in result.warnings)
        return result

    def _judge(self, ranks: Sequence[RankState], contacts: Mapping[str, Contact], now: float) -> WatchResult:
        quiet = {host: contact for host, contact in contacts.items() if contact.quiet}
        if crashed := self._note_crashes(ranks, now):
            return self._judge_crashes(crashed, ranks, quiet, now)
        if quiet:
            self._suspect_from, self._proof = now, None
            return self._judge_silence([state for state in ranks if state.node not in quiet], quiet)
        without_ranks = contacts.keys() - {state.node for state in ranks}
        if without_ranks or len(ranks) < self._world_size:
            return self._judge_start(without_ranks, now)
        result = (
            self._judge_teardown(ranks, now)
            if all(state.finished for state in ranks)
            else self._judge_stall(ranks, now)
        )
        warnings = [self._stragglers.check(ranks)]
        if result.done:
            warnings.insert(0, exits.teardown_crash(ranks))
        if result.done or now - self._began > EXPECT_A_GROUP_AFTER:
            warnings.append(no_process_group(ranks))
        result.warnings += filter(None, warnings)
        return result

    def _note_crashes(self, ranks: Sequence[RankState], now: float) -> list[RankState]:
        """In the order seen. A rank whose script goes on counts only once another has crashed for good."""
        crashed = [state for state in ranks if state.cause]
        if not crashed:
            self._finished_first = {state.rank for state in ranks if state.done}
        seen = self._crashed_at
        self._crashed_at = {(state.node, state.rank): seen.get((state.node, state.rank), now) for state in crashed}
        crashed.sort(key=lambda state: self._crashed_at[state.node, state.rank])
        return crashed if any(state.gone for state in crashed) else []

    def _judge_crashes(
        self, crashed: list[RankState], ranks: Sequence[RankState], quiet: Mapping[str, Contact], now: float
    ) -> WatchResult:
        waited = now - self._crashed_at[crashed[0].node, crashed[0].rank]
        if waited < GATHER_CRASHES_FOR:
            return WatchResult(check_again_in=GATHER_CRASHES_FOR)
        if verdict := exits.first_error(crashed):
            if verdict.cause == "collective-mismatch" and "preamble.length" in " ".join(verdict.evidence):
                if waited < _LAST_POSITIONS_TIMEOUT and not all(state.cause or state.done for state in ranks):
                    return WatchResult(check_again_in=0.2)
                verdict = blame_size_mismatch(verdict, ranks)
            return WatchResult(verdict=verdict)
        if any(contact.closed for contact in quiet.values()):
            return WatchResult(verdict=self._lost(list(quiet)))
        if crashed[0].cause == "peer-lost":
            # A rank that is still in its teardown may yet turn out to have closed its group and then raised.
            finished = [state for state in ranks if state.done and not state.cause]
            first = [state for state in finished if state.rank in self._finished_first]
            if verdict := exits.left_early(crashed, first or finished):
                return WatchResult(verdict=verdict)
        if self._stall and self._stall.verdict.ranks and crashed[0].cause != "peer-lost":
            summary = f"{self._stall.verdict.summary}, until torch's own timeout ended the wait"
            was_busy = self._stall.strength == "work" and self._stall.may_end
            advice = _LONGER_TIMEOUT if was_busy else self._stall.verdict.advice
            verdict = replace(self._stall.verdict, summary=summary, advice=advice)
            return WatchResult(verdict=verdict, stall=self._stall)
        if waited < FIRST_ERROR_TIMEOUT:
            return WatchResult(check_again_in=0.5)
        if quiet:
            return WatchResult(verdict=self._lost(list(quiet)))
        if crashed[0].cause == "collective-timeout":
            return WatchResult(verdict=exits.torch_timed_out(crashed, ranks))
        return WatchResult(verdict=exits.crash_verdict(crashed, crashed))

    def _judge_silence(self, reachable: Sequence[RankState], quiet: Mapping[str, Contact]) -> WatchResult:
        ranks_work = any(state.working for state in reachable)
        seconds = max(contact.silent_for for contact in quiet.values())
        lost = [host for host, contact in quiet.items() if contact.is_lost(self._hang_timeout, ranks_work)]
        if lost:
            closed = [host for host in lost if quiet[host].closed]
            verdict = self._lost(closed or list(quiet))
            return WatchResult(verdict=verdict, stall=Stall("suspicion", verdict, seconds))
        return self._notify(Stall("suspicion", self._lost(list(quiet)), seconds))

    def _judge_start(self, nodes: Collection[str], now: float) -> WatchResult:
        seconds = now - self._began
        if seconds < EXPECT_RANKS_AFTER:
            return WatchResult()
        summary = f"{name_some(nodes)}: torchrun has started no rank in {format_duration(seconds)}"
        stall = Stall("suspicion", blame_nodes("rendezvous-timeout", nodes, summary), seconds)
        if seconds < EXPECT_RANKS_AFTER + heartbeat_timeout(self._hang_timeout):
            return self._notify(stall)
        return WatchResult(verdict=stall.verdict, stall=stall)

    def _judge_teardown(self, ranks: Sequence[RankState], now: float) -> WatchResult:
        lingering = [state for state in ranks if not state.gone]
        if not lingering:
            return WatchResult(done=True)
        self._all_finished_at = min(self._all_finished_at, now)
        limit, seconds = heartbeat_timeout(self._hang_timeout), now - self._all_finished_at
        if all((state.idle_for or 0) >= limit for state in lingering) or seconds >= max(limit, MAX_HEARTBEAT_TIMEOUT):
            summary = f"{who(lingering)} hung on the way out, after the script had finished"
            return WatchResult(done=True, warnings=[blame("teardown-crash", lingering, summary)])
        summary = f"{who(lingering)} finished the script, and the job waits for the exit"
        return self._notify(_as_reported(Stall("work", blame("rank-stalled", lingering, summary), seconds)))

    def _judge_stall(self, ranks: Sequence[RankState], now: float) -> WatchResult:
        if (exited := sum(state.gone for state in ranks)) != self._exited:
            self._suspect_from, self._exited = now, exited
        stall = find_stall(ranks)
        if stall is None:
            cleared, self._notice_is_open = self._notice_is_open, False
            self._proof = self._stall = None
            return WatchResult(cleared=cleared)
        if stall.strength == "idle":
            self._proof = self._stall = None
            return self._judge_idleness(stall)
        if stall.strength == "suspicion":
            # Ranks that waited for a quiet node, or for a rank that has just exited, may be going again since their
            # last sample.
            stall = replace(stall, seconds=min(stall.seconds, now - self._suspect_from))
        self._stall = stall
        if self._is_conclusive(stall, now):
            verdict = stall.verdict
            if stall.strength == "suspicion":
                summary = f"{verdict.summary}; nothing moved for {format_duration(stall.seconds)}"
                verdict = replace(verdict, summary=summary)
            return WatchResult(verdict=verdict, stall=stall)
        result = self._notify(_as_reported(stall))
        result.inspect = stall.strength == "proof" or (
            stall.strength == "suspicion" and max(state.still_for for state in ranks) >= INSPECT_AFTER
        )
        return result

    def _judge_idleness(self, stall: Stall) -> WatchResult:
        """A script may well sleep, so this is never ended, and reported again only when it lasts twice as long."""
        result = WatchResult(inspect=stall.seconds >= self._report_idle_after - INSPECT_AFTER)
        if stall.seconds >= self._report_idle_after:
            self._report_idle_after, self._notice_is_open = 2 * stall.seconds, True
            summary = f"{stall.verdict.summary}; nothing moved for {format_duration(stall.seconds)}"
            result.notice = replace(stall, verdict=replace(stall.verdict, summary=summary, advice=_ONLY_IDLE))
            result.notice = _as_reported(result.notice)
        return result

    def _is_conclusive(self, stall: Stall, now: float) -> bool:
        if stall.strength != "proof":
            self._proof = None
        elif not self._proof or (self._proof[0].cause, self._proof[0].ranks) != (
            stall.verdict.cause,
            stall.verdict.ranks,
        ):
            self._proof = stall.verdict, now
        if self._proof:
            return now - self._proof[1] >= PROOF_HOLDS_FOR
        timed = stall.strength == "suspicion" and stall.may_end and self._hang_timeout is not None
        least = END_POSSIBLE_WORK_AFTER if stall.may_be_work else 0
        return timed and stall.seconds >= max(heartbeat_timeout(self._hang_timeout), least)

    def _notify(self, stall: Stall) -> WatchResult:
        """Honest work is reported once per attempt; a suspicion each time that it arises."""
        if stall.strength == "proof":
            return WatchResult()
        if stall.seconds < (REPORT_WORK_AFTER if stall.strength == "work" else REPORT_SUSPICION_AFTER):
            return WatchResult()
        if not self._notice_is_open:
            self._noticed = {key for key in self._noticed if key[0] == "work"}
        key = (stall.strength, stall.verdict.cause, tuple(stall.verdict.ranks), stall.may_end)
        if key in self._noticed:
            return WatchResult()
        self._noticed.add(key)
        self._notice_is_open = True
        return WatchResult(notice=stall)


def _as_reported(stall: Stall) -> Stall:
    """With the advice that fits a job which is still running."""
    if stall.strength == "work" and stall.may_end:
        return replace(stall, verdict=replace(stall.verdict, advice=_ONLY_SLOW))
    if not stall.may_end:
        return replace(stall, verdict=replace(stall.verdict, advice=f"{stall.verdict.advice} {stall.why_not_ended}"))
    if stall.may_be_work and stall.seconds < SUSPECT_POSSIBLE_WORK_AFTER:
        return replace(stall, strength="work", verdict=replace(stall.verdict, advice=_PERHAPS_SLOW))
    return stall


_ONLY_SLOW = "None, if this is validation or saving. The job is left alone for as long as that rank works."
_PERHAPS_SLOW = (
    "None, if a rank has long work ahead of this, which on a GPU looks the same as a wait. It counts as a hang only "
    "after `hang_timeout`, and no sooner than 2 minutes."
)
_ONLY_IDLE = (
    "None, if the script means to wait. Otherwise look for a lock, a queue, a thread or a network call without a "
    "timeout."
)
_LONGER_TIMEOUT = "The rank was busy, not hung. Give init_process_group a longer timeout, or move that work to a step."
