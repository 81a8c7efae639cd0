"""Picks the first cause among findings: the heaviest, and of equals the earliest, which a few rules then correct."""

from orchestrator.diagnosis.causes import CAUSES
from orchestrator.diagnosis.signatures import Weight
from orchestrator.postmortem.findings import Finding
from orchestrator.postmortem.scan import Scan

# A cause, and the more exact ones that bring it about. Any finding of one of those takes its place.
_EXPLAINED_BY = {
    "disk-full": ("shm-exhausted",),
    "missing-module": ("driver-mismatch",),
    "invalid-device": ("driver-mismatch", "gpu-fault"),
    "p2p-failure": ("cuda-oom",),
    "driver-mismatch": ("gpu-fault",),
}
# The same for hints, which explain only what has no cause of its own.
_HINTED_BY = {
    "rendezvous-timeout": ("host-unresolved",),
    "peer-lost": ("wrong-interface",),
    "invalid-device": ("driver-mismatch", "gpu-fault"),
    "external-signal": ("capacity",),
    "unknown": tuple(name for name in CAUSES if name not in ("missing-module", "user-exception", "unknown")),
}
# These also come about when another rank has failed, so an earlier error goes before them.
_MAY_BE_SECONDARY = ("native-crash", "port-in-use", "collective-mismatch", "efa-failure", "wrong-interface")
_AFTER_A_FAILED_IMPORT = ("missing-module", "rendezvous-timeout", "external-signal")
_WAITS = ("rendezvous-timeout", "host-unresolved", "capacity")


def first_cause(scan: Scan) -> Finding | None:
    findings = [finding for finding in scan.findings if not _is_shutdown_warning(scan, finding)]
    unresolved = [finding for finding in findings if not finding.survived]
    ending = next((finding for finding in unresolved if finding.weight == Weight.ENDING), None)
    unresolved = [finding for finding in unresolved if not _is_teardown_error(finding, ending)]
    unresolved = _without_optional_imports(unresolved)
    best = max(unresolved, key=lambda finding: finding.weight, default=None)
    if best is None or best.weight == Weight.HINT:
        return _endless_wait(scan, unresolved)
    if best.weight < Weight.ENDING:  # what seemed to be training going on may have been a buffer, flushed at exit
        traced = [one for one in findings if one.raised and one.raised.file and one.weight >= Weight.EXCEPTION]
        best = traced[-1] if traced else best
    best = next((finding for finding in unresolved if _led_to(finding, best)), best)
    hints = [finding for finding in unresolved if finding.cause in _HINTED_BY.get(best.cause, ())]
    return hints[-1] if hints else best


def _led_to(finding: Finding, best: Finding) -> bool:
    """Whether `finding` brought about `best`, and so takes its place."""
    is_earlier, same_launcher = finding.position < best.position, finding.origin.launcher == best.origin.launcher
    if best.cause in _MAY_BE_SECONDARY:
        return is_earlier and finding.weight >= Weight.EXCEPTION and finding.cause not in _MAY_BE_SECONDARY
    if best.cause == "external-signal":  # a scheduler signals the other nodes' launchers when one has failed
        return is_earlier and same_launcher and finding.weight == Weight.SECONDARY and best.origin.local_rank is None
    if CAUSES[best.cause].secondary:  # a process died on a node whose log came later
        return not same_launcher and finding.weight == Weight.ENDING and finding.cause in ("host-oom", "native-crash")
    return finding.weight >= Weight.LIKELY and finding.cause in _EXPLAINED_BY.get(best.cause, ())


def _is_shutdown_warning(scan: Scan, finding: Finding) -> bool:
    """Whether it is only a rank's warning, after the job has finished, that the others have left before it."""
    finished = scan.finished_at is not None and scan.finished_at < finding.position
    return finished and finding.weight == Weight.SECONDARY and not finding.raised


def _is_teardown_error(finding: Finding, ending: Finding | None) -> bool:
    """Whether it is what libraries raise, or how they crash, as they are torn down after a timeout or a signal."""
    if not ending or finding.position <= ending.position or finding.origin.launcher != ending.origin.launcher:
        return False
    if finding.cause == "user-exception":
        same_rank = finding.origin.rank is not None and finding.origin.rank == ending.origin.rank
        return same_rank or not (finding.raised and finding.raised.where)
    if finding.cause == "shape-mismatch":  # DDP's check reads zeros from a collective that was aborted
        return ending.cause == "collective-timeout" and "inconsistent 0 params" in finding.quote
    return finding.cause == "native-crash" and ending.cause != "native-crash"


def _without_optional_imports(unresolved: list[Finding]) -> list[Finding]:
    """Drop the failed imports that libraries print and do without.

    One that ended the job has a traceback, or no later error.
    """
    later_errors = (
        finding.position
        for finding in unresolved
        if finding.weight >= Weight.ENDING and finding.cause not in _AFTER_A_FAILED_IMPORT
    )
    last = max(later_errors, default=0)
    return [
        finding
        for finding in unresolved
        if finding.cause != "missing-module" or finding.position > last or _is_uncaught(finding)
    ]


def _is_uncaught(finding: Finding) -> bool:
    """Whether the exception has a traceback, or opens a line or a quoted failure reason."""
    return bool(finding.raised and (finding.raised.file or f'"{finding.raised.name}' in f'"{finding.quote}'))


def _endless_wait(scan: Scan, unresolved: list[Finding]) -> Finding | None:
    """Return the notice of waiting that a log ends with again and again, if it does."""
    waits = [finding for finding in unresolved if finding.cause in _WAITS]
    repeats = sum(3 if finding.cause == "capacity" else finding.count for finding in waits)
    return waits[-1] if repeats >= 3 and scan.position - scan.last_finding_at < 2 else None
