"""Linux's inotify, which tells when the files in a folder are opened, written and removed."""

import contextlib
import os
import select
import struct
import time
from collections.abc import Iterable
from pathlib import Path

CLOSE_WRITE, CLOSE_NOWRITE, OPEN, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x8, 0x10, 0x20, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
_WATCHED = CLOSE_WRITE | CLOSE_NOWRITE | OPEN | MOVED_FROM | MOVED_TO | CREATE | DELETE
_HEADER = struct.Struct("iIII")


class Inotify:
    """Watches the folders below a root. Without inotify it has no events, and `misses_events` is true."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[int, str] = {}
        self._descriptor = -1
        with contextlib.suppress(ImportError, AttributeError):
            import ctypes  # here, as Python may be built without it

            self._libc = ctypes.CDLL(None)
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.misses_events = self._descriptor < 0

    def watch(self, folders: Iterable[str]) -> None:
        """Watch these folders. Call this after each scan, as one may have been renamed, replaced or mounted over."""
        for folder in folders if self._descriptor >= 0 else ():
            number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(self._root / folder), _WATCHED)
            self._folders[number] = folder
            self.misses_events |= number < 0 and os.path.isdir(self._root / folder)

    def wait(self, seconds: float) -> None:
        """Block until there is an event, or for that long."""
        if self._descriptor < 0:
            return time.sleep(seconds)
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        poll.poll(seconds * 1000)
        return None

    def read(self) -> list[tuple[str, int]]:
        """Return the pending events, each as a name below the root and a mask."""
        events = []
        with contextlib.suppress(OSError):
            for _ in range(64):  # a script that never stops opening files must not hold the caller for ever
                data, at = os.read(self._descriptor, 1 << 16), 0
                while at < len(data):
                    number, kind, _, length = _HEADER.unpack_from(data, at)
                    name = os.fsdecode(data[at + _HEADER.size : at + _HEADER.size + length].rstrip(b"\0"))
                    at += _HEADER.size + length
                    self.misses_events |= bool(kind & _OVERFLOW)
                    if name and number in self._folders:
                        events.append((os.path.join(self._folders[number], name), kind))
        return events
