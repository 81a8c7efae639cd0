"""The rules for when a node that sends no heartbeat counts as lost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes

QUIET_AFTER = 3.0  # seconds, after which a node's last report is too old to judge by
MIN_HEARTBEAT_TIMEOUT = 10.0  # TCP needs about this long to recover from a short blip
MAX_HEARTBEAT_TIMEOUT = 1800.0
JOIN_TIMEOUT = 900.0  # downloads end at different times, and names resolve late
_SHORT_TIMEOUT = 5.0


@dataclass(frozen=True)
class Contact:
    """The state of the connection to another node's agent."""

    silent_for: float = 0.0  # seconds since its last message
    closed: bool = False  # its agent hung up and listens no more, which a frozen or cut-off one never does

    @property
    def quiet(self) -> bool:
        return self.silent_for >= QUIET_AFTER

    @property
    def is_out_of_reach(self) -> bool:
        """Whether to stop waiting for the node, if the job is ending anyway."""
        return self.silent_for >= _SHORT_TIMEOUT

    def is_lost(self, hang_timeout: float | None, ranks_work: bool = False) -> bool:
        """Whether to give the node up. It gets longer while `ranks_work`, as only the agents' link may be down."""
        if self.closed:
            return self.is_out_of_reach
        limit = effective_timeout(hang_timeout)
        return self.silent_for >= (max(limit, MAX_HEARTBEAT_TIMEOUT) if ranks_work else limit)


def effective_timeout(hang_timeout: float | None) -> float:
    """Return `hang_timeout` as it is applied: never under the minimum, and the maximum where it is off."""
    return MAX_HEARTBEAT_TIMEOUT if hang_timeout is None else max(hang_timeout, MIN_HEARTBEAT_TIMEOUT)


def node_lost(
    lost: Sequence[str], closed: bool, *, hosts: Sequence[str], procs: int, observer: str, observer_is_cut_off: bool
) -> Verdict:
    """Return the verdict of `observer` on the nodes that it has lost."""
    if observer_is_cut_off or (len(lost) == len(hosts) - 1 > 1 and not closed):
        lost, summary = [observer], f"{observer} is cut off from all other nodes"
    elif closed:
        summary = f"{name_some(lost)} went away: the container or its agent has ended"
    else:
        summary = f"{name_some(lost)} stopped answering: frozen, or cut off from {observer}"
    ranks = [hosts.index(host) * procs + local for host in lost for local in range(procs)]
    return replace(blame_nodes("node-lost", lost, summary), ranks=sorted(ranks))
