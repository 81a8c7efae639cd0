"""The faults, and the order that makes a run's supervisor inject each."""

import signal
from dataclasses import dataclass
from typing import Any

from orchestrator.contract.layout import STOP_GRACE_SECONDS
from orchestrator.contract.state.payloads import RankEvent


@dataclass(frozen=True)
class Fault:
    """A fault that a drill can inject."""

    name: str
    action: str
    signal: int | None = None
    hangs: bool = False  # nothing ends, so the job has to notice by itself

    @property
    def loses_disks(self) -> bool:
        """Whether the job goes on from the store alone."""
        return self.action != "signal"

    def reason_to_skip(self, nodes: int, ranks: int) -> str | None:
        if self.action == "freeze" and nodes < 2:
            return "needs two nodes"
        if self.hangs and ranks < 2:
            return "needs two ranks"
        return None

    def order(self, target: RankEvent) -> dict[str, Any]:
        """Return the supervisor's order that injects the fault into this rank, or into its node."""
        details: dict[str, dict[str, Any]] = {
            "signal": {"host": target.node, "signum": self.signal, "pid": target.pid},
            "freeze": {"host": target.node},
            "kill": {"host": target.node},
            "stop": {"grace": STOP_GRACE_SECONDS},
        }
        return {"action": self.action, **details.get(self.action, {})}


FAULTS = {
    fault.name: fault
    for fault in (
        Fault("kill-rank", "signal", signal.SIGKILL),
        Fault("stall-rank", "signal", signal.SIGSTOP, hangs=True),
        Fault("freeze-node", "freeze", hangs=True),
        Fault("kill-node", "kill"),
        Fault("stop", "stop"),
        Fault("spot", "interrupt"),
    )
}
