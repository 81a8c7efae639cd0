"""How a job ends on a node: its exit code, and the failure file that SageMaker reads."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.contract.layout import STOPPED_EXIT_CODE, Layout
from orchestrator.contract.verdict import Verdict
from orchestrator.node.log.console import Console


@dataclass(frozen=True)
class Outcome:
    """The job's final state, with the verdict if it failed."""

    state: Literal["completed", "failed", "stopped"]
    verdict: Verdict | None = None

    @property
    def exit_code(self) -> int:
        # Not 0 for a stop: after a spot interruption, that could be taken for a job that is complete.
        return {"completed": 0, "failed": 1, "stopped": STOPPED_EXIT_CODE}[self.state]

    def to_dict(self) -> dict[str, Any]:
        return {"state": self.state, "verdict": self.verdict and self.verdict.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Outcome":
        return cls(values["state"], values["verdict"] and Verdict.from_dict(values["verdict"]))

    def declare(self, layout: Layout, console: Console) -> None:
        """Log the outcome, and write a failure's text to the file that SageMaker shows as FailureReason."""
        text = console.secrets.redact_verdict(self.verdict).failure_text() if self.verdict else ""
        with contextlib.suppress(OSError):
            _reserve(layout).unlink(missing_ok=True)
            if self.verdict:
                layout.failure.parent.mkdir(exist_ok=True)
                layout.failure.write_text(text, encoding="utf-8")
        console.info(f"failed: {text}" if self.verdict else self.state)
        console.event("ended", **self.to_dict())


def reserve_failure_file(layout: Layout) -> None:
    """Reserve disk space for the failure file, so that even a full disk can be reported."""
    with contextlib.suppress(OSError):
        _reserve(layout).write_bytes(bytes(1 << 16))


def _reserve(layout: Layout) -> Path:
    return layout.failure.with_name(".reserve")
