"""Shows the agent's own bugs, which must neither pass unseen nor take the job's work with them."""

import contextlib
import traceback
from collections.abc import Iterator

from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.node.log.console import Console

_FRAMES = 4
_ADVICE = "This is a fault of orchestrator itself. Please report it, with the log."


class BugReporter:
    """Logs the agent's own exceptions as warnings, each only once, as a handler may raise one for every message."""

    def __init__(self, console: Console, host: str) -> None:
        self._console = console
        self._host = host
        self._shown: set[tuple[str, type]] = set()

    def show(self, task: str, error: Exception) -> None:
        if (task, type(error)) not in self._shown:
            self._shown.add((task, type(error)))
            self._console.warn(self.verdict(task, error))

    @contextlib.contextmanager
    def shown(self, task: str) -> Iterator[None]:
        """Warn of any exception from the block, and go on with the code after it."""
        try:
            yield
        except Exception as error:
            self.show(task, error)

    def verdict(self, task: str, error: Exception) -> Verdict:
        """Describe a bug, blaming no node, as the machine is not at fault. `task` completes "could not ..."."""
        summary = self._console.redact(f"the agent on {self._host} could not {task}: {type(error).__name__}: {error}")
        stack = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES))
        return blame_nodes("unknown", [], summary, stack.splitlines(), _ADVICE)
