"""The transports to try when the first collective fails, and where a test of one went wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import CAUSES, ON_OTHER_INSTANCES
from orchestrator.diagnosis.evidence import RankState, blame_nodes

_CAUSES = ("collective-timeout", "p2p-failure", "efa-failure", "shm-exhausted", "unknown")
_NETWORK_ADVICE = (
    "Allow all traffic within the security group, inbound and outbound, and check NCCL_SOCKET_IFNAME if you set it. "
    f"If only one node is named, {ON_OTHER_INSTANCES}"
)


@dataclass(frozen=True)
class TransportOption:
    """One way to configure NCCL or replace it, with what that costs in speed."""

    name: str
    cost: str = ""
    variables: dict[str, str] = field(default_factory=dict)


_SOCKETS = TransportOption(
    "NCCL_NET=Socket NCCL_NET_PLUGIN=none",
    "nodes talk over TCP, at a fraction of EFA's speed",
    {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"},
)


@dataclass(frozen=True)
class TransportTestResult:
    """How far one rank got in a test."""

    stage: str = "start"  # then within (its node), between (a node and the leader), all, and done
    node_rank: int = 0  # of the node that this stage was about
    gigabytes_per_second: float = 0.0
    cause: str = ""
    error: str = ""


def suspects_transport(verdict: Verdict, ranks: Sequence[RankState]) -> bool:
    """Whether a failure came in the first collective, and has a cause that another transport might avoid."""
    in_first_collective = any(state.backend for state in ranks) and not any(state.completed for state in ranks)
    return verdict.cause in _CAUSES and in_first_collective


def transports(*, efa: bool, allow_gloo: bool) -> list[TransportOption]:
    """Return the options in the order to try them, the default first."""
    no_p2p = {"NCCL_P2P_DISABLE": "1"}
    no_shm = {**no_p2p, "NCCL_SHM_DISABLE": "1"}
    options = [
        TransportOption("the default"),
        TransportOption("NCCL_P2P_DISABLE=1", "GPUs within a node talk through host memory, which is slower", no_p2p),
        TransportOption("NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1", "GPUs within a node talk over the network", no_shm),
    ]
    if efa:
        sockets = {**no_shm, **_SOCKETS.variables}
        name = " ".join(f"{variable}={value}" for variable, value in sockets.items())
        options += [_SOCKETS, TransportOption(name, "all GPUs talk over TCP, at a fraction of EFA's speed", sockets)]
    if allow_gloo:
        cost = "every collective goes through the CPU and TCP, often ten times slower"
        options.append(TransportOption("Gloo instead of NCCL", cost, {"ORCHESTRATOR_FORCE_GLOO": "1"}))
    return options


def left_to_try(
    options: Sequence[TransportOption], results: Mapping[str, Sequence[TransportTestResult]]
) -> list[TransportOption]:
    """Return the options after the first, which has failed with these `results`.

    For a fault between nodes, sockets come first, as that is no reason to slow the GPUs within each node.
    """
    signs = {sign for of_host in results.values() for result in of_host for sign in (result.stage, result.cause)}
    is_between = "efa-failure" in signs or signs.isdisjoint(("within", "p2p-failure", "shm-exhausted"))
    return sorted(options[1:], key=lambda transport: not (is_between and transport == _SOCKETS))


def locate_fault(results: Mapping[str, Sequence[TransportTestResult]]) -> Verdict | None:
    """Return a verdict on where a test failed, or None if it passed. `results` has the hosts in order.

    The earliest stage is to blame, as ranks in a later one only wait for it.
    """
    hosts = list(results)
    everyone = [(host, result) for host, of_host in results.items() for result in of_host]
    if all(result.stage == "done" for _, result in everyone):
        return None
    if nodes := {host for host, result in everyone if result.stage == "within"}:
        what, cause = "among the ranks of one node", "p2p-failure"
    elif pairs := [result.node_rank for _, result in everyone if result.stage == "between"]:
        nodes, what, cause = {hosts[min(pairs)]}, f"with {hosts[0]}", "collective-timeout"
    else:
        nodes, what, cause = set(), "among all ranks", "collective-timeout"
    error = next((result for _, result in everyone if result.cause and not CAUSES[result.cause].secondary), None)
    summary = f"a test all-reduce {what} {f'failed: it {error.error}' if error else 'never completed'}"
    advice = _NETWORK_ADVICE if cause == "collective-timeout" and not error else ""
    cause = error.cause if error and error.cause != "user-exception" else cause
    return blame_nodes(cause, nodes, f"{name_some(nodes)}: {summary}" if nodes else summary, advice=advice)
