"""What a backend on this machine supplies: nodes that can be started, signalled, frozen and removed."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class NodeSpec:
    host: str  # algo-N
    root: Path  # its own `/opt/ml` tree, already filled
    environment: dict[str, str]  # the request's and the platform's variables, without secrets
    gpus: list[str]  # its share of this machine's, by index or UUID


class Nodes(Protocol):
    """Lives in a run's supervisor. Only `start` may raise OrchestratorError; a node that has ended is ignored."""

    interface: str

    def start(self, specs: list[NodeSpec], write_log: Callable[[str], None]) -> dict[str, subprocess.Popen[bytes]]:
        """Per host, a process whose stdout is the node's log and whose exit code is the node's.

        `say` adds a tagged line to the run's log. A stop interrupts this call with an exception, and after a spot
        interruption it is called again.
        """

    def signal(self, host: str, signum: int, pid: int | None = None) -> None:
        """Signals the agent, or the process that the node knows by this pid."""

    def freeze(self, host: str) -> None: ...

    def thaw(self, host: str) -> None: ...

    def warnings(self) -> list[str]:
        """How the run has so far differed from one on SageMaker."""

    def remove(self) -> None:
        """Kills all that `start` made, and leaves the trees to the calling user.

        Safe to repeat, and to call from another process after the supervisor has died.
        """
