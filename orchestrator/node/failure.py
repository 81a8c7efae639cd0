"""The exception that carries a verdict out of any of the node's code."""

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes


class JobFailure(Exception):
    """A failure with its verdict. `reason` says why no restart follows."""

    def __init__(self, verdict: Verdict, reason: str = "", stalled_seconds: float = 0) -> None:
        super().__init__(verdict.summary)
        self.verdict = verdict
        self.reason = reason or f"a restart on the same instances cannot cure {verdict.cause}"
        self.stalled_seconds = stalled_seconds


def failure(cause: str, node: str | None, what: str, advice: str = "") -> JobFailure:
    """Return a JobFailure that blames `node`, if one is given. The advice defaults to the cause's own."""
    summary = f"{node}: {what}" if node else what
    return JobFailure(blame_nodes(cause, [node] if node else [], summary, advice=advice))
