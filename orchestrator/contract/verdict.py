"""The verdict on a failure, and its text form in SageMaker's failure file."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FAILURE_TEXT_LIMIT = 890  # SageMaker keeps 1024 characters, some of which are its own

_FAILURE_TEXT = re.compile(r"(?:\w+Error: )?\[([a-z][a-z0-9]*(?:-[a-z0-9]+)*)\] (.+?)(?:, exit code: \d+)?", re.DOTALL)
_CULPRITS = re.compile(r"(?:ranks? (\d{1,6}(?:-\d{1,6})?(?:, \d{1,6}(?:-\d{1,6})?)*) on )?(algo-\d+(?:, algo-\d+)*)")


@dataclass(frozen=True)
class Verdict:
    """A diagnosed failure: its cause, the ranks and nodes to blame, the evidence, and what to do."""

    cause: str
    summary: str  # one line, culprit first
    ranks: list[int] = field(default_factory=list)  # the culprits' global ranks
    nodes: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    advice: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Verdict":
        return cls(
            cause=str(values["cause"]),
            summary=str(values["summary"]),
            ranks=[int(rank) for rank in values.get("ranks", ())],
            nodes=[str(node) for node in values.get("nodes", ())],
            evidence=[str(line) for line in values.get("evidence", ())],
            advice=str(values.get("advice", "")),
        )

    def failure_text(self) -> str:
        """Return the failure file's contents. The limit is kept in bytes, the stricter reading of "characters"."""
        advice = f" | Fix: {shorten(self.advice, 300)}" if self.advice else ""
        room = FAILURE_TEXT_LIMIT - len(advice.encode())
        return shorten(f"[{self.cause}] {self.summary}", room) + advice

    @classmethod
    def from_failure_text(cls, text: str) -> "Verdict | None":
        """Parse a failure file, or the FailureReason made of one. Return None if another launcher wrote it."""
        match = _FAILURE_TEXT.fullmatch(text.strip())
        if not match:
            return None
        summary, _, advice = match[2].partition(" Fix: ")
        ranks: list[int] = []
        nodes: list[str] = []
        if culprits := _CULPRITS.match(summary):
            nodes = culprits[2].split(", ")
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", culprits[1] or ""):
                ranks += range(int(first), int(last or first) + 1)
        return cls(match[1], summary.removesuffix(" |"), ranks, nodes, advice=advice)


def shorten(text: str, limit: int) -> str:
    """Collapse text to one line, and truncate it to `limit` bytes of UTF-8."""
    encoded = " ".join(text.split()).encode(errors="replace")
    return encoded.decode() if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "..."
