"""Measures from /proc whether a rank does anything: CPU time, I/O and network traffic."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.node.rank.tcp_traffic import Traffic
from orchestrator.node.system.processes import open_files, read_stat

# These poll or spin whether or not the rank gets anywhere.
_HELPER_THREADS = ("pt_nccl", "pt_gloo", "gloo_tcp", "pt_tcpstore", "NCCL", "cuda")
_HELPER_PROCESSES = ("wandb", "gpu_stats", "nvidia-smi")
_BUSY_TICKS = 3  # of 100 CPU ticks in a second; a loop that only polls stays below
_HEAVY_TICKS = 20
_BUSY_BYTES = 200_000
_KEEP_ALIVE_BYTES = 1000  # from 2.24 on, NCCL sends its neighbours a few bytes every second, also when it hangs
_SOCKET_WAITS = ("unix_stream", "sk_wait_data", "skb_wait", "sock_alloc_send")  # in the kernel's own names
_PRIVATE_FUTEX = 128


@dataclass(frozen=True)
class ActivityCounters:
    """One reading of a rank's counters. They only grow, so two readings tell what happened between them."""

    threads: dict[int, int]  # CPU ticks of the rank's own threads
    children: dict[int, int]  # CPU ticks of the processes below it; first, under its pid, of those it reaped
    main_io: int  # bytes that the main thread has read and written
    all_io: int  # the same for its own threads and the processes below it
    in_disk_wait: bool
    peer_traffic: dict[int, int] | None  # by socket, to and from the job's nodes
    other_traffic: dict[int, int] | None
    helper_bytes: int = 0  # a logging service always trickles, but it also fetches and uploads for the script
    socket_wakeups: dict[int, int] = field(default_factory=dict)  # of the threads that are blocked on a socket
    asleep_since: int | None = None  # the main thread's wakeups, if all threads only sleep or wait for each other
    beside: dict[int, tuple[str, int, int]] = field(default_factory=dict)  # name, ticks and bytes, by process


@dataclass(frozen=True)
class RelatedProcesses:
    """A rank's process, and the others whose activity may count as its own."""

    pid: int
    probe_thread: int | None
    below: Collection[int]  # its descendants
    beside: Collection[int]  # others of its script, orphans, and servers from `prepare`: they may be working for it
    store_ports: Collection[int]


def read_activity(
    related: RelatedProcesses, traffic: Mapping[int, Traffic] | None, peers: Collection[str]
) -> ActivityCounters | None:
    """Read a rank's counters, or return None if there is no /proc or the rank is gone.

    `traffic` has all TCP sockets by inode, and `peers` the addresses of the job's nodes.
    """
    pid = related.pid
    try:
        stats = {int(task): read_stat(f"/proc/{pid}/task/{task}/stat") for task in os.listdir(f"/proc/{pid}/task")}
    except OSError:
        return None
    own = {
        task: stat[1]
        for task, stat in stats.items()
        if stat and task != related.probe_thread and (task == pid or not stat[0].startswith(_HELPER_THREADS))
    }
    others = {child: stat for child in (*related.below, *related.beside) if (stat := read_stat(f"/proc/{child}/stat"))}
    helpers = [child for child, stat in others.items() if stat[0].startswith(_HELPER_PROCESSES)]
    below = {child: others[child][1] for child in related.below if child in others and child not in helpers}
    if pid not in own or (main_io := _io_bytes(f"/proc/{pid}/task/{pid}/io")) is None:
        return None

    def sockets(pids: Iterable[int]) -> dict[int, Traffic]:
        links = (link for pid in pids for link in open_files(pid).values() if link.startswith("socket:["))
        found = {inode: traffic[inode] for link in links if traffic and (inode := int(link[8:-1])) in traffic}
        # NCCL's monitor polls torch's store all the time.
        return {inode: entry for inode, entry in found.items() if not set(entry.ports) & set(related.store_ports)}

    def moved(pid: int) -> int:
        return (_io_bytes(f"/proc/{pid}/io") or 0) + sum(entry.moved for entry in sockets([pid]).values())

    used = sockets([pid, *below])
    to_peers = {inode: entry.moved for inode, entry in used.items() if entry.peer in peers}
    to_others = {inode: entry.moved for inode, entry in used.items() if entry.peer not in peers}
    waits = {f"/proc/{pid}/task/{task}": "" for task in own} | {f"/proc/{child}/task/{child}": "" for child in below}
    waits = {task: _read_text(f"{task}/wchan") for task in waits}
    is_asleep = all(_waits_for_no_process(task, wait) for task, wait in list(waits.items())[: len(own)])
    return ActivityCounters(
        threads={task: _ticks(fields[11:13]) for task, fields in own.items()},
        children={pid: _ticks(own[pid][13:15]), **{child: _ticks(fields[11:15]) for child, fields in below.items()}},
        main_io=main_io,
        all_io=_io_bytes_without(pid, stats.keys() - own.keys())
        + sum(_io_bytes(f"/proc/{child}/io") or 0 for child in below),
        in_disk_wait=any(fields[0] == "D" for fields in (*own.values(), *below.values())),
        peer_traffic=None if traffic is None else to_peers,
        other_traffic=None if traffic is None else to_others,
        helper_bytes=sum(map(moved, helpers)),
        socket_wakeups={
            int(Path(task).name): _wakeups(task)
            for task, wait in waits.items()
            if any(name in wait for name in _SOCKET_WAITS)
        },
        asleep_since=_wakeups(f"/proc/{pid}/task/{pid}") if is_asleep else None,
        beside={
            other: (stat[0], _ticks(stat[1][11:15]), moved(other))
            for other in related.beside
            if (stat := others.get(other)) and other not in helpers
        },
    )


def was_active(
    before: ActivityCounters,
    after: ActivityCounters,
    pid: int,
    *,
    in_call: bool,
    waiting: bool,
    on_nccl: bool,
    spins: bool,
) -> bool:
    """Whether the rank did work between two readings.

    A rank that is `waiting` for others may log, poll and redraw on the side, so only heavy work counts there. `in_call`
    says that it is inside torch.distributed, and `spins` that it busy-waits for a GPU, so its CPU time means nothing.
    """
    transfers = before.peer_traffic != after.peer_traffic
    if on_nccl:
        transfers = max(_growth(before.peer_traffic, after.peer_traffic), default=0) >= _KEEP_ALIVE_BYTES
    helped = after.helper_bytes - before.helper_bytes >= _BUSY_BYTES
    if waiting:
        main = after.threads[pid] - before.threads[pid]
        others = sum(_growth(before.threads, after.threads)) - main
        # Autograd's threads spin too.
        computes = not spins and (main >= _BUSY_TICKS or others >= _HEAVY_TICKS)
        moved = after.all_io - before.all_io + sum(_growth(before.other_traffic, after.other_traffic))
        children = sum(_growth(before.children, after.children)) >= (_HEAVY_TICKS if in_call else _BUSY_TICKS)
        on_the_side = helped or children or moved >= _BUSY_BYTES
        return transfers or computes or on_the_side or (before.main_io != after.main_io and not in_call)
    downloads = helped or before.other_traffic != after.other_traffic
    computes = _worked(before.threads, after.threads) or _worked(before.children, after.children)
    receives = any(before.socket_wakeups.get(task, count) != count for task, count in after.socket_wakeups.items())
    return computes or transfers or downloads or receives or after.in_disk_wait or before.all_io != after.all_io


def active_beside(before: ActivityCounters, after: ActivityCounters) -> str:
    """Return the name of a process beside the rank that did something, or an empty string."""
    for pid, (name, ticks, moved) in after.beside.items():
        _, ticks_before, moved_before = before.beside.get(pid, ("", 0, -1))
        if ticks - ticks_before >= _BUSY_TICKS or moved != moved_before:
            return name
    return ""


def stayed_asleep(before: ActivityCounters, after: ActivityCounters) -> bool:
    """Whether the rank neither polled nor listened, so that it cannot have been waiting for another process."""
    return after.asleep_since is not None and after.asleep_since == before.asleep_since


def _worked(before: Mapping[int, int], after: Mapping[int, int]) -> bool:
    """Whether threads or processes came or went, or used enough CPU ticks."""
    return before.keys() != after.keys() or sum(after.values()) - sum(before.values()) >= _BUSY_TICKS


def _growth(before: Mapping[int, int] | None, after: Mapping[int, int] | None) -> list[int]:
    return [count - (before or {}).get(key, 0) for key, count in (after or {}).items()]


def _ticks(fields: list[str]) -> int:
    return sum(map(int, fields))


def _io_bytes(path: str) -> int | None:
    lines = _read_text(path).splitlines()
    counts = [int(line.split()[1]) for line in lines if line.startswith(("rchar", "wchar", "read_bytes"))]
    return sum(counts) if counts else None


def _io_bytes_without(pid: int, threads: Collection[int]) -> int:
    """Return a process's I/O less that of these threads.

    It subtracts from the process's count, as that includes threads and children that came and went between readings.
    """

    def of_threads() -> int:
        return sum(_io_bytes(f"/proc/{pid}/task/{thread}/io") or 0 for thread in threads)

    for _ in range(5):  # until the threads did no I/O between the two reads
        left_out, total = of_threads(), _io_bytes(f"/proc/{pid}/io") or 0
        if of_threads() == left_out:
            break
    return total - left_out


def _wakeups(task: str) -> int:
    return int(_read_text(f"{task}/status").partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0] or 0)


def _waits_for_no_process(task: str, wait: str) -> bool:
    """Whether a thread sleeps, or waits for a lock that is private to its process. `wait` is its wchan."""
    if "futex" not in wait:
        return "nanosleep" in wait
    arguments = _read_text(f"{task}/syscall").split()
    return len(arguments) > 3 and bool(int(arguments[2], 16) & _PRIVATE_FUTEX)


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
