"""Diagnoses a job after the fact: any job's logs in, one verdict out. Start at `scan.py`.

`logfiles.py`, which alone does I/O, reads the files, and `exports.py` unwraps CloudWatch's formats. `prefilter.py`
drops the lines that cannot matter, `records.py` says who printed the rest, and `scan.py` turns them into findings. Of
those, `first_cause.py` picks one, `culprits.py` finds its ranks and nodes, and `verdict.py` words the result.
"""

from collections.abc import Iterable

from orchestrator.contract.verdict import Verdict
from orchestrator.postmortem.scan import Scan
from orchestrator.postmortem.verdict import build_verdict


def diagnose_logs(logs: Iterable[tuple[str, Iterable[str]]]) -> Verdict:
    """Return the verdict on pairs of a log's name and its lines.

    A name may come again, and one string may hold many complete lines.
    """
    scan = Scan()
    for name, lines in logs:
        scan.read(name, lines)
    return build_verdict(scan)
