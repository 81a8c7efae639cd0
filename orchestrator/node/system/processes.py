"""Starts, finds, reaps and ends the agent's descendants."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from stat import S_IWUSR
from typing import Literal

_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h
_KILL_TIMEOUT = 60.0


@dataclass(frozen=True)
class Child:
    """A process that the agent has started."""

    process: "subprocess.Popen[bytes]"
    output: int  # a pipe, which the caller closes
    exited: "asyncio.Future[int]"


class ProcessManager:
    """Starts and reaps every child of the agent, as one reaper must serve both them and the orphans that it adopts."""

    def __init__(self) -> None:
        self.own: set[int] = set()  # the pids of those that work for the agent, and so outlive an attempt
        self._running: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        if sys.platform == "linux" and os.getpid() != 1:
            with contextlib.suppress(ImportError):
                import ctypes

                ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
        *,
        stdin: int = subprocess.DEVNULL,
    ) -> Child:
        """Start a command in a session of its own, with its stdout and stderr on one pipe."""
        output, writer = os.pipe()
        try:
            process = subprocess.Popen(
                command, env=environment, cwd=folder, stdin=stdin, stdout=writer, stderr=writer, start_new_session=True
            )
        except BaseException:
            os.close(output)
            raise
        finally:
            os.close(writer)
        self._running[process.pid] = Child(process, output, asyncio.get_running_loop().create_future())
        return self._running[process.pid]

    async def capture(
        self,
        command: Sequence[str],
        seconds: float | None,
        environment: Mapping[str, str] | None = None,
        is_own: bool = False,
    ) -> tuple[int, str]:
        """Run a short command, and return its exit code and output. Raises OSError if it cannot start.

        It is killed after `seconds`. With `is_own`, it is listed in `own` while it runs.
        """
        child = self.start(command, environment)
        reading = asyncio.ensure_future(asyncio.to_thread(_read_all, child.output))
        self.own |= {child.process.pid} if is_own else set()
        try:
            await asyncio.wait([child.exited], timeout=seconds)
        finally:
            self.own.discard(child.process.pid)
            if not child.exited.done():
                send_signal(-child.process.pid, signal.SIGKILL)
        await asyncio.wait([reading], timeout=2)
        return (
            child.exited.result() if child.exited.done() else -signal.SIGKILL,
            reading.result() if reading.done() else "",
        )

    async def kill_all(self, exclude: Callable[[], Collection[int]] = tuple) -> list[int]:
        """Kill every descendant except those in `exclude` and their descendants, and return those that would not die.

        `exclude` is called anew for each round of kills, as an upload may start between two.
        """
        deadline = asyncio.get_running_loop().time() + _KILL_TIMEOUT
        for pid in self._running.keys() - set(exclude()):  # all that can be done where there is no /proc
            send_signal(-pid, signal.SIGKILL)
        while (alive := descendants(os.getpid(), exclude())) and asyncio.get_running_loop().time() < deadline:
            for pid in alive:
                send_signal(pid, signal.SIGKILL)
            await asyncio.sleep(0.01)
        return alive

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._running.pop(ended[0], None):
                    child.process.returncode = os.waitstatus_to_exitcode(ended[1])
                    if not child.exited.done():
                        child.exited.set_result(child.process.returncode)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def read_stat(path: str) -> tuple[str, list[str]] | None:
    """Return the name, and the fields from the state on, of a /proc stat file, or None once the process is gone."""
    try:
        with open(path, errors="replace") as file:
            head, _, rest = file.read().rpartition(")")
    except OSError:
        return None
    return (head.partition("(")[2], rest.split()) if rest else None


def is_running(pid: int) -> bool:
    """Whether a process exists and is no zombie. It is always False where there is no /proc."""
    stat = read_stat(f"/proc/{pid}/stat")
    return stat is not None and stat[1][0] not in "ZX"


def is_sleeping(thread: int) -> bool:
    stat = read_stat(f"/proc/{thread}/task/{thread}/stat")
    return stat is not None and stat[1][0] == "S"


def disposition(pid: int, number: int) -> Literal["caught", "ignored", "default"]:
    """Return what a process does with a signal."""
    stat = read_stat(f"/proc/{pid}/stat")
    ignored, caught = (int(mask) >> (number - 1) & 1 for mask in (stat[1][30:32] if stat else "00"))
    return "caught" if caught else "ignored" if ignored else "default"


def program_of(pid: int) -> str:
    """Return the name of a process's executable, or an empty string."""
    try:
        return Path(os.readlink(f"/proc/{pid}/exe")).name
    except OSError:
        return ""


def is_shell(pid: int) -> bool:
    return program_of(pid) in ("sh", "bash", "dash", "zsh", "ksh", "ash", "busybox")


def ancestors(pid: int) -> list[int]:
    """Return a process's parent, then the parent of that, and so on."""
    found = [pid]
    while stat := read_stat(f"/proc/{found[-1]}/stat"):
        found.append(int(stat[1][1]))
    return found[1:]


def family_tree() -> dict[int, list[int]]:
    """Return the children of each process."""
    tree: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdigit() and (stat := read_stat(f"/proc/{name}/stat")):
            tree.setdefault(int(stat[1][1]), []).append(int(name))
    return tree


def descendants(pid: int, exclude: Collection[int] = (), tree: Mapping[int, list[int]] | None = None) -> list[int]:
    tree = family_tree() if tree is None else tree
    found = [pid]
    for parent in found:
        found += [child for child in tree.get(parent, ()) if child not in exclude]
    return found[1:]


def open_files(pid: int) -> dict[str, str]:
    """Return what each of a process's descriptors points to, by its path in /proc."""
    found = {}
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[entry.path] = os.readlink(entry.path)
    return found


def open_for_writing(folder: Path) -> set[str]:
    """Return the files below a folder that any of the agent's descendants has open for writing."""
    return set(writers_in(folder))


def writers_in(folder: Path) -> dict[str, int]:
    """Map each file below a folder that is open for writing to a descendant of the agent that has it open."""
    prefix = f"{folder.resolve()}/"
    writers: dict[str, int] = {}
    for pid in descendants(os.getpid()):
        for descriptor, path in open_files(pid).items():
            with contextlib.suppress(OSError):
                if path.startswith(prefix) and os.lstat(descriptor).st_mode & S_IWUSR:
                    writers.setdefault(path.removeprefix(prefix), pid)
    return writers


def _read_all(pipe: int) -> str:
    with open(pipe, errors="replace") as file:
        return file.read()
