"""Diagnosis after the fact: any job's logs in, one verdict out.

exports.py unwraps CloudWatch's formats, sieve.py drops the lines that cannot matter, records.py says who printed the
rest, scan.py turns them into findings, first_cause.py weighs those, and decide.py words the verdict.
Nothing here does I/O.
"""

from collections.abc import Iterable

from orchestrator.contract.verdict import Verdict
from orchestrator.postmortem.scan import Scan
from orchestrator.postmortem.verdict import build_verdict


def diagnose_logs(logs: Iterable[tuple[str, Iterable[str]]]) -> Verdict:
    """Takes pairs of a log's name and its lines. A name may come again, and one string may hold many whole lines."""
    scan = Scan()
    for name, lines in logs:
        scan.read(name, lines)
    return build_verdict(scan)
