"""Verdicts on how the ranks were started: by a launcher that the job does not expect, or out of the probe's reach."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.diagnosis.efficiency import no_process_group
from orchestrator.diagnosis.evidence import RankState, at, blame, who

_CLASHES = ("port-in-use", "duplicate-gpu")


def launch_warnings(ranks: Sequence[RankState], procs_per_node: int) -> Iterator[Verdict]:
    """Warn of a launcher that runs once per rank, of ranks in separate groups, and of ranks that are not watched."""
    launching = [state for state in ranks if state.launcher]
    if launching and procs_per_node > 1:
        summary = f"the script runs once per rank, so it starts {launching[0].launcher} {procs_per_node} times a node"
        yield blame("launcher-conflict", launching, summary)
    if any(0 < (state.group_size or 0) < len(ranks) for state in launching) and (warning := no_process_group(ranks)):
        yield warning
    reasons = defaultdict(list)
    for state in ranks:
        reasons[state.unwatched].append(state)
    for reason, unwatched in reasons.items():
        if reason:
            yield blame("rank-unwatched", unwatched, f"a hang of {who(unwatched)} may go unseen: {reason}")


def overlooked_failure(state: RankState) -> Verdict:
    """Warn of a rank that failed below a script which exited with 0."""
    summary = f"{who([state])} {state.error}{at(state)}, but the script that started it exited with 0"
    advice = "Check the model. Put `set -eo pipefail` in the script, so that a rank's failure fails the attempt."
    return replace(blame(state.cause, [state], summary), advice=advice)


def with_launcher_conflict(verdict: Verdict, ranks: Sequence[RankState]) -> Verdict:
    """Put a port or a GPU that is taken twice down to the script's own launcher, if it starts one."""
    launcher = next((state.launcher for state in ranks if state.launcher), "")
    if not launcher or verdict.cause not in _CLASHES:
        return verdict
    summary = f"{verdict.summary}; the script starts {launcher} below orchestrator's own torchrun"
    return replace(verdict, cause="launcher-conflict", summary=summary, advice=CAUSES["launcher-conflict"].advice)
