"""Keeps this node's files of the last commits, whatever the script does to them, while the disk has room."""

import contextlib
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

from orchestrator.contract.checkpoints import BACKUP_FOLDER, KEPT_SUFFIX, SavedFile, fingerprint
from orchestrator.contract.layout import IGNORED_SUFFIX, MARKER_SUFFIXES
from orchestrator.node.checkpoints.filenames import series_of, step_of
from orchestrator.node.checkpoints.folder import CheckpointFolder
from orchestrator.node.checkpoints.integrity import stat_of
from orchestrator.node.system.hardware import free_bytes

_ROOM_FOR_A_SAVE = 1.25  # times the last one
_CHUNK = 1 << 18  # small enough to stay in the processor's cache


class Backups:
    """A backup is a hard link where the script leaves a file's contents alone, and else a copy. Its methods block."""

    def __init__(
        self, folder: CheckpointFolder, scratch: Path, pattern: str | None, warn: Callable[[str], None]
    ) -> None:
        self.interrupted = False  # a copy that is under way must not hold up the end of an attempt
        self._folder = folder
        self._scratch = scratch
        self._pattern = pattern
        self._warn = warn
        self._lock = threading.RLock()
        self._paths: dict[str, Path] = {}  # by key, oldest first
        self._newest: dict[str, SavedFile] = {}
        self._saves: dict[str, int] = {}  # the first save that had each series
        self._names: set[str] = set()
        self._save_size = 0
        self._set_aside: dict[str, Path] = {}

    def keep(self, files: Mapping[str, SavedFile], retaining: Collection[str]) -> bool:
        """Whether it has all of these now. It gives up all others but the keys in `retaining`."""
        with self._lock:
            files = {name: file for name, file in files.items() if not file.link}
            for key in self._paths.keys() - set(retaining) - {file.backup_key for file in files.values()}:
                self._paths.pop(key).unlink(missing_ok=True)
            self._newest = files
            sizes: dict[int, int] = {}
            for file in files.values():
                sizes[file.save] = sizes.get(file.save, 0) + file.size
            self._save_size = max(sizes.values(), default=0)
            wanted = sorted((n for n in files if files[n].backup_key not in self._paths), key=lambda n: -files[n].save)
            by_link = {name for name in wanted if self._is_left_alone(name, files[name])}
            kept = 0
            for _, save in itertools.groupby(wanted, key=lambda name: files[name].save):
                names = list(save)
                copied = sum(files[name].size for name in names if name not in by_link)
                has_room = self._free(_ROOM_FOR_A_SAVE * self._save_size + copied, newest_too=False)
                if not has_room and all(name in by_link or step_of(name, self._pattern) for name in names):
                    by_link.update(names)  # a numbered name is seldom overwritten
                    has_room = self._free(_ROOM_FOR_A_SAVE * self._save_size, newest_too=False)
                if has_room:
                    kept += sum(self._back_up(name, files[name], name in by_link) for name in names)
                else:
                    self._warn("the disk has no room for a backup of the newest checkpoint beside the next save")
            return kept == len(wanted)

    def hold_in_sync(self, files: Mapping[str, SavedFile], retaining: Collection[str]) -> bool:
        """As `keep`, for the copies that SageMaker uploads."""
        with self._lock:
            wanted = {file.backup_key: (name, file) for name, file in files.items() if not file.link}
            for key in set(self._synced()) - wanted.keys() - set(retaining):
                for suffix in ("", *MARKER_SUFFIXES):
                    (self._folder.path / (key + suffix)).unlink(missing_ok=True)
            try:
                for key, (name, file) in wanted.items():
                    if not _has(self._folder.path / key, file.size, file.fingerprint):
                        self._share(name, file)
            except OSError:
                return False
            return True

    def make_room(self) -> None:
        """Gives up backups, the oldest first, before they can be what fills the disk."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            committed = max((file.written for file in self._newest.values()), default=0)
            under_way = sum(copy.size for copy in self._folder.files.values() if copy.written > committed)
            expected = _ROOM_FOR_A_SAVE * self._save_size
            # A save that has outgrown the last may not fit either way, and then the backup is all that is left.
            self._free(max(expected - under_way, self._save_size / 10), newest_too=under_way <= expected)
        finally:
            self._lock.release()

    def note_set_aside(self, file: SavedFile, path: Path) -> None:
        self._set_aside[file.backup_key] = path

    def path_of(self, file: SavedFile) -> Path | None:
        key = file.backup_key
        paths = (self._paths.get(key), self._folder.path / key, self._set_aside.get(key))
        return next((path for path in paths if path and _has(path, file.size, file.fingerprint)), None)

    def keys(self) -> list[str]:
        """Of those that are sound: a hard link changes with its file, and one from S3 may be half there."""
        with self._lock:
            found = []
            for key in {*self._paths, *self._synced(), *self._set_aside}:
                with contextlib.suppress(ValueError):
                    size, value, written = Path(key).stem.split("-")
                    found += [key] if self.path_of(SavedFile(int(size), int(value, 16), int(written))) else []
            return found

    def staging(self) -> Path:
        """A folder for a checkpoint that is downloaded only as a backup."""
        return self._outside / "download"

    def free(self, needed: int) -> None:
        """Gives up older backups until that many bytes are free."""
        with self._lock:
            self._free(needed, newest_too=False)

    def drop_set_aside(self) -> None:
        for path in self._set_aside.values():
            path.unlink(missing_ok=True) if path.name.endswith(IGNORED_SUFFIX) else None

    def remove_all(self) -> None:
        self.interrupted = True
        self.keep({}, ())
        shutil.rmtree(self._outside, ignore_errors=True)

    @cached_property
    def _outside(self) -> Path:
        """Beside the checkpoint folder, unless that is a volume of its own, as it is on SageMaker."""
        path = self._folder.path.resolve()
        return self._scratch / "backups" if os.path.ismount(path) else path.with_name(f".{path.name}-backups")

    def _is_left_alone(self, name: str, file: SavedFile) -> bool:
        """Whether the script's next save will be another file, by what it has done so far."""
        first_save = self._saves.setdefault(series_of(name), file.save)
        is_new_name = name not in self._names and file.save != first_save
        self._names.add(name)
        return is_new_name or self._folder.was_replaced(name)

    def _back_up(self, name: str, file: SavedFile, by_link: bool) -> bool:
        source, stamp = self._folder.path / name, self._folder.stamp_holding(name, file)
        if file.backup_key in self._paths:
            return True
        if not stamp or self.interrupted:
            return False
        outside, inside = (
            self._outside / Path(file.backup_key).name,
            self._folder.path / f"{file.backup_key}.link{IGNORED_SUFFIX}",
        )
        # A hard link cannot leave its mount.
        target = next((path for path in (outside, inside) if by_link and _link(source, path)), outside)
        try:
            if not target.exists():
                self._folder.reads.expect_open(name)
                self._copy(source, target)
        except OSError:
            stamp = None
        if (
            self.interrupted
            or not stamp
            or stat_of(source) not in (stamp, None)
            or not _has(target, file.size, file.fingerprint)
        ):
            target.unlink(missing_ok=True)
            return False
        self._paths[file.backup_key] = target
        return True

    def _share(self, name: str, file: SavedFile) -> None:
        source, target = self.path_of(file), self._folder.path / file.backup_key
        if not source:
            raise FileNotFoundError(name)
        partial = target.with_name(target.name + IGNORED_SUFFIX)
        try:
            if not _link(source, partial):
                if (free_bytes(self._folder.path) or 0) < _ROOM_FOR_A_SAVE * self._save_size + file.size:
                    raise OSError("no room")
                self._copy(source, partial)
            if not _has(partial, file.size, file.fingerprint):
                raise OSError("interrupted")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _copy(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(source, "rb", buffering=0) as reading, open(target, "wb") as writing:
            while not self.interrupted and (chunk := reading.read(_CHUNK)):
                writing.write(chunk)
        shutil.copystat(source, target)

    def _free(self, needed: float, newest_too: bool) -> bool:
        """Whether there is that much room now."""

        def has_room() -> bool:
            folders = (self._folder.path, self._outside.parent)
            return all((free := free_bytes(folder)) is None or free >= needed for folder in folders)

        if has_room():
            return True
        newest = {file.backup_key for file in self._newest.values()}
        spare = [(key, path) for key, path in self._set_aside.items() if path.name.endswith(IGNORED_SUFFIX)]
        spare += [*self._paths.items(), *((key, self._folder.path / key) for key in self._synced())]
        in_use = {stamp.inode for name in self._folder.files if (stamp := stat_of(self._folder.path / name))}
        for key, path in sorted(spare, key=lambda item: item[0] in newest):
            stamp = stat_of(path)
            if stamp and stamp.inode not in in_use and (newest_too or key not in newest):
                path.unlink()
                self._paths.pop(key, None)
                if key in newest:
                    self._warn("the disk is nearly full, so the backup of the newest checkpoint is given up")
                if has_room():
                    return True
        return False

    def _synced(self) -> list[str]:
        return [f"{BACKUP_FOLDER}/{path.name}" for path in (self._folder.path / BACKUP_FOLDER).glob(f"*{KEPT_SUFFIX}")]


def _link(source: Path, target: Path) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True


def _has(path: Path, size: int, value: int) -> bool:
    try:
        return path.stat().st_size == size and fingerprint(path) == value
    except OSError:
        return False
