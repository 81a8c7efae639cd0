"""Checks what the nodes report of themselves, before any rank starts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import ON_OTHER_INSTANCES
from orchestrator.diagnosis.evidence import blame_nodes

_MEGABYTE = 1 << 20
_LEAST_DISK = 4 * _MEGABYTE
_LITTLE_DISK = 512 * _MEGABYTE
_LITTLE_SHM = 128 * _MEGABYTE


@dataclass(frozen=True)
class NodeFacts:
    """What one node has: GPUs, versions, and free space in bytes."""

    gpus: int
    procs: int
    torch: str
    code: str  # a hash
    efa: bool
    free_shm: int | None
    free_disk: dict[str, int]  # by folder
    free_for_code: dict[str, int] = field(default_factory=dict)  # where steps run, and need not write


def check_nodes(nodes: Mapping[str, NodeFacts]) -> tuple[Verdict | None, list[Verdict]]:
    """Return what is sure to break the job, and warnings of what only might."""
    free_disk = {host: facts.free_disk for host, facts in nodes.items()}
    failure = (
        _differ("ranks per node", {host: f"{facts.procs}" for host, facts in nodes.items()}, _SAME_GPUS)
        or _differ("torch", {host: facts.torch for host, facts in nodes.items()}, _SAME_TORCH)
        or _differ("code", {host: facts.code for host, facts in nodes.items()}, _SAME_CODE)
        or _short_of_disk(free_disk, _LEAST_DISK)
    )
    warnings = [
        _differ("GPU count", {host: f"{facts.gpus}" for host, facts in nodes.items()}, _SAME_GPUS),
        _short_of_disk(free_disk, _LITTLE_DISK)
        or _short_of_disk({host: facts.free_for_code for host, facts in nodes.items()}, _LITTLE_DISK, _WRITE_ELSEWHERE),
        _short_of_shm(nodes),
    ]
    return failure, [warning for warning in warnings if warning]


_SAME_GPUS = f"Use one instance type for all nodes. If they are of one type, a GPU has failed: {ON_OTHER_INSTANCES}"
_SAME_TORCH = "Pin torch in the requirements, and name the image by digest."
_SAME_CODE = "Give every node the same code, and do not shard the channel that holds it."
_WRITE_ELSEWHERE = (
    "The script runs in that folder, which may be on the container's small root disk, whatever `volume_size` is. "
    "Write large files into ${output_dir}, ${checkpoint_dir} or /tmp, and not to relative paths."
)


def _differ(what: str, values: Mapping[str, str], advice: str) -> Verdict | None:
    """Blame the nodes whose value is not the most common one."""
    usual = Counter(values.values()).most_common(1)[0][0]
    odd = [host for host, value in values.items() if value != usual]
    if not odd:
        return None
    others = name_some(values.keys() - set(odd))
    summary = f"{name_some(odd)} and {others} differ in {what}: {values[odd[0]]} against {usual}"
    return blame_nodes("nodes-differ", odd, summary, advice=advice)


def _short_of_disk(nodes: Mapping[str, Mapping[str, int]], least: int, advice: str = "") -> Verdict | None:
    short = {host: item for host, folders in nodes.items() for item in folders.items() if item[1] < least}
    if not short:
        return None
    folder, free = next(iter(short.values()))
    summary = f"{name_some(short)}: only {free // _MEGABYTE} MB are free in {folder}"
    return blame_nodes("disk-full", short, summary, advice=advice)


def _short_of_shm(nodes: Mapping[str, NodeFacts]) -> Verdict | None:
    short = {host: facts.free_shm for host, facts in nodes.items() if facts.free_shm is not None}
    short = {host: free for host, free in short.items() if free < _LITTLE_SHM}
    if not short:
        return None
    summary = f"{name_some(short)}: only {min(short.values()) // _MEGABYTE} MB are free in /dev/shm"
    return blame_nodes("shm-exhausted", short, f"{summary}, which DataLoader workers and NCCL need")
