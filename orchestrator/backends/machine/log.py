"""A run's log: one file for all nodes, whose lines are a time, a host and the text."""

import mmap
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

from orchestrator.backends.base import LogLine, Tail
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.loglines import plain_text

_LONGEST_LINE = 1_000_000  # as in CloudWatch
_POLL_SECONDS = 0.1


class LogWriter:
    """Appends the nodes' lines to the run's log, from any thread."""

    def __init__(self, folder: RunFolder) -> None:
        self._file = folder.log.open("ab", buffering=0)
        self._lock = threading.Lock()

    def write(self, host: str, text: str) -> None:
        with self._lock, suppress(OSError):  # a full disk must not block the node
            self._file.write(f"{time.time():.3f} {host} {plain_text(text)}\n".encode())

    def copy(self, host: str, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(_LONGEST_LINE):
                self.write(host, line.removesuffix(b"\n").decode(errors="replace"))


def read_log(
    folder: RunFolder, node: str | None, follow: bool, containing: Sequence[str] = (), tail: Tail | None = None
) -> Iterator[LogLine | None]:
    with folder.log.open("rb") as file:
        if tail and os.fstat(file.fileno()).st_size:
            yield from _read_tail(file, node, containing, tail)
        while True:
            more_may_come = follow and folder.is_alive()
            yield from (line for line in _complete_lines(file) if node in (None, line.node))
            if not more_may_come:
                return
            yield None
            time.sleep(_POLL_SECONDS)


def _read_tail(file: IO[bytes], node: str | None, containing: Sequence[str], tail: Tail) -> list[LogLine]:
    """Search for the tail from the end, and leave the file's position after its last complete line."""
    # Only a line that holds these bytes is worth parsing.
    needle = (containing[0] if len(containing) == 1 else f" {node} " if node else "\n").encode()
    found: list[LogLine] = []
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        file.seek(start := log.rfind(b"\n", 0) + 1)
        while len(found) < tail.count and (at := log.rfind(needle, 0, start)) >= 0:
            start = log.rfind(b"\n", 0, at) + 1
            line = _parse(log[start : log.find(b"\n", at)])
            if line and node in (None, line.node) and tail.shows(line.text):
                found.append(line)
    return found[::-1]


def _complete_lines(file: IO[bytes]) -> Iterator[LogLine]:
    while line := file.readline():
        if not line.endswith(b"\n"):
            file.seek(-len(line), 1)
            return
        if parsed := _parse(line[:-1]):
            yield parsed


def _parse(line: bytes) -> LogLine | None:
    try:
        stamp, host, text = line.decode(errors="replace").split(" ", 2)
        return LogLine(host, float(stamp), text)
    except ValueError:  # truncated by a full disk
        return None
