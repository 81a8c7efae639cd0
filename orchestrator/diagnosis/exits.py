"""Verdicts on processes that ended: which error came first, and which are secondary errors that it caused."""

import signal
from collections.abc import Sequence

from orchestrator.contract.names import name_ranks
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.diagnosis.causes import CAUSES, advice_for, recognise
from orchestrator.diagnosis.evidence import RankState, at, blame, blame_nodes, who
from orchestrator.diagnosis.tracebacks import final_output, last_error, last_stack, users_line

_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_ONLY_RAISED = ("missing-module", "bad-arguments", "access-denied")  # causes that never abort a process


def how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    known = {int(member): member.name for member in signal.Signals}
    return f"was killed by {known.get(-exit_code, f'signal {-exit_code}')}"


def explain_exception(error: str, traceback: Sequence[str]) -> tuple[str, str]:
    """Return the cause, and what to say of the rank, for an exception that ended its main code."""
    cause = (recognise(traceback) or ("user-exception", ""))[0]
    # A connection that the script made for itself is its own matter, and says nothing of another rank.
    if CAUSES[cause].secondary and not any("torch" in line or "gloo" in line for line in traceback):
        cause = "user-exception"
    return cause, f"raised {shorten(error, 400)}"


def explain_exit(exit_code: int, tail: Sequence[str], out_of_memory: bool | None) -> tuple[str, str]:
    """Return the cause, and what to say of the rank, for an exit without an exception.

    `tail` has its last lines. `out_of_memory` is whether the kernel has killed for memory, or None if that is unknown.
    """
    ended = how_it_ended(exit_code)
    if exit_code == -signal.SIGKILL:
        if out_of_memory is False:
            return "external-signal", f"{ended}, and not for lack of memory"
        return "host-oom", f"{ended}{', as the node ran out of memory' if out_of_memory else ''}"
    if exit_code < 0 and -exit_code not in _CRASH_SIGNALS:
        return "external-signal", ended
    cause, line = _explain_crash(-exit_code, tail) if exit_code < 0 else _explain_error_exit(exit_code, tail)
    return cause, f"{ended}: {shorten(line, 300)}" if line else ended


def first_error(crashed: Sequence[RankState]) -> Verdict | None:
    """Blame the first crash that is not a secondary error, given the ranks in the order that they crashed."""
    real = [state for state in crashed if not CAUSES[state.cause].secondary]
    return crash_verdict(real, crashed) if real else None


def crash_verdict(candidates: Sequence[RankState], crashed: Sequence[RankState]) -> Verdict:
    """Blame the first of the candidates, with those that failed for the same cause at the same line."""
    first = candidates[0]
    alike = [state for state in candidates if (state.cause, state.line) == (first.cause, first.line)]
    verb, colon, rest = first.error.partition(": ")
    evidence = [f"rank {first.rank} {first.error}", *(f"  in {frame}" for frame in first.stack)]
    if others := {state.rank for state in crashed} - {state.rank for state in alike}:
        evidence.append(f"{name_ranks(others)} failed too")
    return blame(first.cause, alike, f"{who(alike)} {verb}{at(first)}{colon}{rest}", evidence)


def torch_timed_out(victims: Sequence[RankState], ranks: Sequence[RankState]) -> Verdict:
    """Explain torch's own timeout. The ranks that report it only waited, so the culprits are among the others."""
    others = [state for state in ranks if not state.cause and not state.waiting]
    culprits = [state for state in others if not state.working and not state.done] or others
    waited = f"{name_ranks(state.rank for state in victims)} waited{at(victims[0])} until torch's own timeout"
    evidence = [f"rank {victims[0].rank} {victims[0].error}"]
    if not culprits:
        return blame("collective-timeout", [], f"no rank is known to be missing, yet {waited}", evidence)
    cause = "rank-exited-early" if all(state.done for state in culprits) else "rank-stalled"
    return blame(cause, culprits, f"{who(culprits)} stayed away{at(culprits[0])}, while {waited}", evidence)


def left_early(victims: Sequence[RankState], finished: Sequence[RankState]) -> Verdict | None:
    """Blame ranks that had finished for the victims' errors, as Gloo fails a collective once a member has left."""
    victim = victims[0]
    if group := next((position for position in victim.positions or () if position.latest), None):
        members = group.member_ranks()
        finished = [state for state in finished if state.rank in members] or finished
    if not finished:
        return None
    summary = f"{who(finished)} finished early, while {name_ranks(state.rank for state in victims)} went on"
    summary += f" to a collective{at(victim)}"
    return blame("rank-exited-early", finished, summary, [f"rank {victim.rank} {victim.error}"])


def teardown_crash(ranks: Sequence[RankState]) -> Verdict | None:
    """Warn of ranks that exited with an error after the script had finished."""
    crashed = [state for state in ranks if state.finished and state.exit_code]
    if not crashed:
        return None
    summary = f"{who(crashed)} {how_it_ended(crashed[0].exit_code or 0)} after the script had finished"
    return blame("teardown-crash", crashed, summary)


def step_failure(step: str, node: str, exit_code: int, tail: Sequence[str], folder: str) -> Verdict:
    """Explain a failed requirements, prepare or finalize step by its last lines."""
    ending = final_output(tail)
    cause, error = recognise(ending) or ("step-failed", last_error(ending))
    line = users_line(last_stack(ending), folder)
    summary = f"{node}: {step} {how_it_ended(exit_code)}{f' at {line}' if line else ''}"
    summary += f": {shorten(error, 400)}" if error else ""
    advice = advice_for("step-failed" if CAUSES[cause].secondary else cause, error)
    return blame_nodes("step-failed", [node], summary, [shorten(line, 200) for line in tail[-8:]], advice)


def _explain_crash(number: int, tail: Sequence[str]) -> tuple[str, str]:
    """Return the cause and the deciding line for a crash by a signal.

    Only an abort or a bus error has a printed reason. Any other error in the output is one that the script survived.
    """
    if number == signal.SIGABRT and (found := _libfabric_reason(tail)):
        return found
    before_dump = [line for line in tail if not line.startswith('  File "')]
    ending = _from_last("terminate called", tail) or final_output(before_dump)
    found = recognise(ending) if number in (signal.SIGABRT, signal.SIGBUS) else None
    if not found or found[0] in _ONLY_RAISED or found[1].startswith("Fatal Python error"):
        return "native-crash", ""
    return found


def _libfabric_reason(tail: Sequence[str]) -> tuple[str, str] | None:
    """Find libfabric's reason to abort anywhere: it comes many lines before the stack, and no script survives it."""
    return next((found for line in tail if (found := recognise([line])) and found[0] == "efa-fork"), None)


def _explain_error_exit(exit_code: int, tail: Sequence[str]) -> tuple[str, str]:
    tail = final_output(tail)
    found = recognise(tail)
    if found and found[0] == "native-crash" and exit_code < 128:  # a child's crash, or one that came only afterwards
        return "user-exception", ""
    return found or ("user-exception", last_error(tail))


def _from_last(mark: str, tail: Sequence[str]) -> Sequence[str]:
    return tail[next((index for index in reversed(range(len(tail))) if mark in tail[index]), len(tail)) :]
