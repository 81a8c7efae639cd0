"""SageMaker's checkpoint sync for one node, simulated with the worst behaviour that AWS allows.

A delete reaches the store at once. An upload takes the file as it is, complete or not, and finishes later, in no order.
Links are left out, and an upload that has not finished when the sync stops is lost.
"""

import os
import random
import shutil
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from orchestrator.backends.machine.files import files_below
from orchestrator.backends.machine.markers import MarkerWriter
from orchestrator.contract.layout import IGNORED_SUFFIX, MARKER_SUFFIXES

_TICK_SECONDS = 0.1
LATENCY_SECONDS = (0.05, 0.4)
BYTES_PER_SECOND = 200e6  # of each file


class SyncTarget(Protocol):
    """The store that all nodes upload to. It is called from each node's thread."""

    def put(self, name: str, contents: Path) -> None:
        """Store a file under this name. `contents` may be moved away."""

    def delete(self, name: str) -> None: ...


class _FileVersion(NamedTuple):
    """The fields of a file's status that change when it is written or replaced."""

    modified: int
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_FileVersion":
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)


class _PendingUpload(NamedTuple):
    """A copy of a file in the spool, which reaches the store at `finish_at`."""

    contents: Path
    version: _FileVersion  # from before it was read, so that a file that changed meanwhile is uploaded again
    finish_at: float


@dataclass
class _FolderScan:
    """What one pass over the checkpoint folder found."""

    files: dict[str, _FileVersion] = field(default_factory=dict)
    markers: list[str] = field(default_factory=list)
    folders: dict[str, int] = field(default_factory=dict)  # when each was last modified


class CheckpointSync:
    """Mirrors a node's checkpoint folder to the store, in a thread.

    What the folder holds at first counts as already stored. `spool` holds the pending uploads.
    """

    def __init__(self, folder: Path, store: SyncTarget, spool: Path) -> None:
        spool.mkdir(parents=True, exist_ok=True)
        self.error: OSError | None = None  # the last one that kept a file from the store
        self._folder, self._store, self._spool = folder, store, spool
        self._markers = MarkerWriter(folder)
        self._seen = _scan(folder).files
        self._stored = dict(self._seen)
        self._uploads: dict[str, _PendingUpload] = {}
        self._unmarked: set[str] = set()  # stored, but not yet marked so
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._ending.set()
        if self._thread.is_alive():
            self._thread.join()
        for name in list(self._uploads):
            self._drop(name)

    def step(self, now: float) -> None:
        scan = _scan(self._folder)
        before, self._seen = self._seen, scan.files
        gone = before.keys() - self._seen.keys()
        self._markers.observe(scan.folders, gone, self._seen.keys() - before.keys(), now)
        for name in gone:
            self._drop(name)
            self._stored.pop(name, None)
            self._store.delete(name)
        for name in [name for name, upload in self._uploads.items() if upload.finish_at <= now]:
            self._finish(name)
        self._unmarked = {name for name in self._unmarked if self._is_stored(name) and not self._markers.finish(name)}
        for name, version in self._seen.items():
            is_waiting = self._stored.get(name) != version and name not in self._uploads
            if is_waiting and not self._ending.is_set() and self._markers.begin(name):
                self._begin(name, version, now)
        for marker in scan.markers:
            if marker.rpartition(".")[0] not in self._seen:
                self._markers.remove(marker)

    def _repeat(self) -> None:
        pause = _TICK_SECONDS
        while not self._ending.wait(pause):
            worked = time.thread_time()
            self.step(time.monotonic())
            pause = max(_TICK_SECONDS, time.thread_time() - worked)  # at most half a core, which the nodes need

    def _begin(self, name: str, version: _FileVersion, now: float) -> None:
        seconds = random.uniform(*LATENCY_SECONDS) + version.size / BYTES_PER_SECOND
        self._uploads[name] = _PendingUpload(self._spool / uuid.uuid4().hex, version, now + seconds)
        try:
            shutil.copyfile(self._folder / name, self._uploads[name].contents)
        except OSError as error:
            self._drop(name)
            if not isinstance(error, FileNotFoundError | PermissionError):  # gone since, or not yet ours to read
                self.error = error

    def _finish(self, name: str) -> None:
        try:
            self._store.put(name, self._uploads[name].contents)
            self._stored[name] = self._uploads[name].version
            self._unmarked.add(name)
        except OSError as error:
            self.error = error
        self._drop(name)

    def _drop(self, name: str) -> None:
        if upload := self._uploads.pop(name, None):
            upload.contents.unlink(missing_ok=True)

    def _is_stored(self, name: str) -> bool:
        try:
            return self._stored.get(name) == _FileVersion.of((self._folder / name).lstat())
        except OSError:
            return False


def checkpoint_files(folder: Path) -> dict[str, Path]:
    """Return the folder's files by name, without SageMaker's markers."""
    return {name: path for name, path in files_below(folder) if not name.endswith(MARKER_SUFFIXES) and path.is_file()}


def _scan(root: Path) -> _FolderScan:
    scan, folders = _FolderScan(), [""]
    while folders:
        folder = folders.pop()
        with suppress(OSError):  # gone since, or not yet ours to enter
            scan.folders[folder] = (root / folder).stat().st_mtime_ns
            for entry in list(os.scandir(root / folder)):
                name = f"{folder}/{entry.name}" if folder else entry.name
                if name.endswith(IGNORED_SUFFIX):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(name)
                elif name.endswith(MARKER_SUFFIXES):
                    scan.markers.append(name)
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        scan.files[name] = _FileVersion.of(entry.stat(follow_symlinks=False))
    return scan
