"""Finds the ranks and nodes to blame for a cause. A rank that reports only a secondary error is never one of them."""

from orchestrator.contract.names import natural_key
from orchestrator.diagnosis.causes import CAUSES
from orchestrator.postmortem.findings import Finding
from orchestrator.postmortem.records import Origin
from orchestrator.postmortem.scan import Scan

# Whichever rank meets one of these first, it is no more to blame than the others.
_OF_THE_NODE = ("shm-exhausted", "driver-mismatch", "efa-failure", "wrong-architecture", "host-unresolved")
_OF_NOBODY = ("external-signal", "quota", "capacity", "unknown", "peer-lost", "rendezvous-timeout")
_MOST_LAUNCHERS = 256


def find_culprits(scan: Scan, cause: str, findings: list[Finding]) -> tuple[list[int], list[str]]:
    """Return the ranks and the nodes to blame, given the findings that decided the cause."""
    if cause in _OF_NOBODY:
        return [], []
    if cause == "collective-timeout":
        return _absent(scan), []
    if cause == "collective-mismatch":
        return scan.collectives.minority(), []
    if cause == "shape-mismatch" and (odd := scan.collectives.odd_models()):
        return odd, []
    origins = [finding.origin for finding in findings]
    nodes = _nodes(scan, origins)
    if cause in _OF_THE_NODE:
        return [], nodes
    if cause == "duplicate-gpu":
        return sorted(scan.collectives.sharing_a_gpu), nodes
    if ranks := _ranks(scan, origins):
        return ranks, nodes
    for finding in findings[:_MOST_LAUNCHERS]:
        on_node = scan.launchers.ranks_on(finding.origin.node)
        ranks += on_node if 0 < len(on_node) <= finding.count else _ranks(scan, _failed_beside(scan, finding))
    return sorted(set(ranks)) or _only_rank_that_raised(scan, findings[0]), nodes


def victims(scan: Scan) -> list[int]:
    """Return the ranks that report a secondary error."""
    return _ranks(scan, [finding.origin for finding in _secondary_errors(scan)])


def _failed_beside(scan: Scan, finding: Finding) -> list[Origin]:
    """Return the ranks that a finding's launcher saw fail, for a line that names no rank itself."""
    secondary = [error.origin for error in _secondary_errors(scan) if error.origin.launcher == finding.origin.launcher]
    cleared = set(_ranks(scan, secondary))
    exits = [
        ended
        for ended in scan.launchers.exits(finding.origin)
        if (rank := scan.launchers.global_rank(ended.origin)) is not None and rank not in cleared
    ]
    first = [ended for ended in exits if ended.first]
    if secondary and not cleared:  # some of them are victims, and their lines do not say which
        return [ended.origin for ended in first if ended.position >= finding.position][:1]
    codes = {ended.code for ended in first or exits}
    return [ended.origin for ended in exits if ended.code in codes]


def _only_rank_that_raised(scan: Scan, finding: Finding) -> list[int]:
    """Return the launcher's one rank with an exception, if there is just one.

    A kernel's or a library's own line has no prefix, but the exception that it leads to has.
    """
    raised = [one for one in scan.findings if one.raised and not one.survived and not CAUSES[one.cause].secondary]
    ranks = _ranks(scan, [one.origin for one in raised if one.origin.launcher == finding.origin.launcher])
    return ranks if len(ranks) == 1 else []


def _absent(scan: Scan) -> list[int]:
    """Return the ranks that never entered the collective that timed out."""
    waiting = scan.collectives.calls.keys()
    if named := scan.collectives.absent - waiting:
        return sorted(named)
    # One gap among the ranks that timed out in one call. More gaps are more likely lines that were left out.
    silent = set(range(scan.launchers.world_size() or max(waiting, default=0) + 1)) - waiting
    alone = len(silent) == 1 and len(scan.collectives.quotes) == 1
    return sorted(silent) if alone and (len(waiting) > 2 or scan.launchers.world_size()) else []


def _secondary_errors(scan: Scan) -> list[Finding]:
    return [finding for finding in scan.findings if CAUSES[finding.cause].secondary and not finding.survived]


def _ranks(scan: Scan, origins: list[Origin]) -> list[int]:
    return sorted({rank for origin in origins if (rank := scan.launchers.global_rank(origin)) is not None})


def _nodes(scan: Scan, origins: list[Origin]) -> list[str]:
    return sorted({node for origin in origins if (node := scan.launchers.node(origin))}, key=natural_key)
