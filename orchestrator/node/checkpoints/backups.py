"""Keeps this node's files of the last commits, whatever the script does to them, while the disk has room.

A *backup* is the agent's own hard link to, or copy of, one version of a committed file. It is identified by
`SavedFile.backup_key`, and stands in for the file once the script has overwritten or deleted that.
"""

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

_HEADROOM = 1.25  # the free space that the next save needs, as a multiple of the last one's size
_CHUNK = 1 << 18  # small enough to stay in the processor's cache


class Backups:
    """This node's backups: hard links where the script leaves a file's contents alone, and else copies.

    All methods block.
    """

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
        self._first_saves: dict[str, int] = {}  # the first save that had each series
        self._seen_names: set[str] = set()
        self._save_size = 0
        self._quarantined: dict[str, Path] = {}

    def keep(self, files: Mapping[str, SavedFile], retaining: Collection[str]) -> bool:
        """Back up these files, and drop all other backups but the keys in `retaining`. Returns True if all succeed."""
        with self._lock:
            files = {name: file for name, file in files.items() if not file.link}
            for key in self._paths.keys() - set(retaining) - {file.backup_key for file in files.values()}:
                self._paths.pop(key).unlink(missing_ok=True)
            self._newest = files
            # The largest of these saves is the estimate for the next one.
            sizes: dict[int, int] = {}
            for file in files.values():
                sizes[file.save] = sizes.get(file.save, 0) + file.size
            self._save_size = max(sizes.values(), default=0)
            wanted = sorted((n for n in files if files[n].backup_key not in self._paths), key=lambda n: -files[n].save)
            by_link = {name for name in wanted if self._is_safe_to_link(name, files[name])}
            kept = 0
            for _, save in itertools.groupby(wanted, key=lambda name: files[name].save):
                names = list(save)
                copied = sum(files[name].size for name in names if name not in by_link)
                has_room = self._free(_HEADROOM * self._save_size + copied, newest_too=False)
                if not has_room and all(name in by_link or step_of(name, self._pattern) for name in names):
                    by_link.update(names)  # a numbered name is seldom overwritten
                    has_room = self._free(_HEADROOM * self._save_size, newest_too=False)
                if has_room:
                    kept += sum(self._back_up(name, files[name], name in by_link) for name in names)
                else:
                    self._warn("the disk has no room for a backup of the newest checkpoint beside the next save")
            return kept == len(wanted)

    def keep_in_synced_folder(self, files: Mapping[str, SavedFile], retaining: Collection[str]) -> bool:
        """Do as `keep` does, for the backups inside the checkpoint folder, which SageMaker uploads."""
        with self._lock:
            wanted = {file.backup_key: (name, file) for name, file in files.items() if not file.link}
            for key in set(self._synced_keys()) - wanted.keys() - set(retaining):
                for suffix in ("", *MARKER_SUFFIXES):
                    (self._folder.path / (key + suffix)).unlink(missing_ok=True)
            try:
                for key, (name, file) in wanted.items():
                    if not _has_contents(self._folder.path / key, file.size, file.fingerprint):
                        self._copy_to_synced_folder(name, file)
            except OSError:
                return False
            return True

    def make_room(self) -> None:
        """Drop backups, the oldest first, so that they are never what fills the disk."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            committed_at = max((file.written for file in self._newest.values()), default=0)
            written_since = sum(info.size for info in self._folder.files.values() if info.written > committed_at)
            expected = _HEADROOM * self._save_size
            # A save that has outgrown the last may not fit either way, and then the backup is all that is left.
            self._free(max(expected - written_since, self._save_size / 10), newest_too=written_since <= expected)
        finally:
            self._lock.release()

    def add_quarantined(self, file: SavedFile, path: Path) -> None:
        """Let a file outside the script's sight serve as the backup of that version."""
        self._quarantined[file.backup_key] = path

    def path_of(self, file: SavedFile) -> Path | None:
        """Return the path of an intact backup of that version, or None."""
        key = file.backup_key
        paths = (self._paths.get(key), self._folder.path / key, self._quarantined.get(key))
        return next((path for path in paths if path and _has_contents(path, file.size, file.fingerprint)), None)

    def keys(self) -> list[str]:
        """Return the keys of the intact backups. A hard link changes with its file, and one from S3 may be partial."""
        with self._lock:
            found = []
            for key in {*self._paths, *self._synced_keys(), *self._quarantined}:
                with contextlib.suppress(ValueError):
                    size, expected_fingerprint, written = Path(key).stem.split("-")
                    found += (
                        [key] if self.path_of(SavedFile(int(size), int(expected_fingerprint, 16), int(written))) else []
                    )
            return found

    def staging(self) -> Path:
        """Return the folder for a checkpoint that is downloaded only as a backup."""
        return self._backup_folder / "download"

    def free(self, needed: int) -> None:
        """Drop older backups until that many bytes are free."""
        with self._lock:
            self._free(needed, newest_too=False)

    def drop_quarantined(self) -> None:
        """Delete the quarantined files that SageMaker does not upload."""
        for path in self._quarantined.values():
            if path.name.endswith(IGNORED_SUFFIX):
                path.unlink(missing_ok=True)

    def remove_all(self) -> None:
        self.interrupted = True
        self.keep({}, ())
        shutil.rmtree(self._backup_folder, ignore_errors=True)

    @cached_property
    def _backup_folder(self) -> Path:
        """The backups' folder: beside the checkpoint folder, unless that is a volume of its own, as on SageMaker."""
        path = self._folder.path.resolve()
        return self._scratch / "backups" if os.path.ismount(path) else path.with_name(f".{path.name}-backups")

    def _is_safe_to_link(self, name: str, file: SavedFile) -> bool:
        """Return whether the script's next save will write another file, judging by what it has done so far."""
        first_save = self._first_saves.setdefault(series_of(name), file.save)
        is_new_name = name not in self._seen_names and file.save != first_save
        self._seen_names.add(name)
        return is_new_name or self._folder.was_replaced(name)

    def _back_up(self, name: str, file: SavedFile, by_link: bool) -> bool:
        """Link or copy one file. Returns False if that fails, is interrupted, or the file changes meanwhile."""
        source, stat = self._folder.path / name, self._folder.stat_if_in_place(name, file)
        if file.backup_key in self._paths:
            return True
        if not stat or self.interrupted:
            return False
        outside = self._backup_folder / Path(file.backup_key).name
        inside = self._folder.path / f"{file.backup_key}.link{IGNORED_SUFFIX}"
        # A hard link cannot leave its mount.
        target = next((path for path in (outside, inside) if by_link and _link(source, path)), outside)
        try:
            if not target.exists():
                self._folder.reads.expect_open(name)
                self._copy(source, target)
        except OSError:
            stat = None
        if (
            self.interrupted
            or not stat
            or stat_of(source) not in (stat, None)
            or not _has_contents(target, file.size, file.fingerprint)
        ):
            target.unlink(missing_ok=True)
            return False
        self._paths[file.backup_key] = target
        return True

    def _copy_to_synced_folder(self, name: str, file: SavedFile) -> None:
        """Link or copy a file's backup into the checkpoint folder. Raises OSError if it cannot."""
        source, target = self.path_of(file), self._folder.path / file.backup_key
        if not source:
            raise FileNotFoundError(name)
        partial = target.with_name(target.name + IGNORED_SUFFIX)
        try:
            if not _link(source, partial):
                if (free_bytes(self._folder.path) or 0) < _HEADROOM * self._save_size + file.size:
                    raise OSError("no room")
                self._copy(source, partial)
            if not _has_contents(partial, file.size, file.fingerprint):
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
        """Drop backups until `needed` bytes are free, and return whether they are."""

        def has_room() -> bool:
            folders = (self._folder.path, self._backup_folder.parent)
            return all((free := free_bytes(folder)) is None or free >= needed for folder in folders)

        if has_room():
            return True
        newest = {file.backup_key for file in self._newest.values()}
        removable = [(key, path) for key, path in self._quarantined.items() if path.name.endswith(IGNORED_SUFFIX)]
        removable += [*self._paths.items(), *((key, self._folder.path / key) for key in self._synced_keys())]
        # Removing a hard link to a file that the script still has would free nothing.
        in_use = {stat.inode for name in self._folder.files if (stat := stat_of(self._folder.path / name))}
        for key, path in sorted(removable, key=lambda item: item[0] in newest):
            stat = stat_of(path)
            if stat and stat.inode not in in_use and (newest_too or key not in newest):
                path.unlink()
                self._paths.pop(key, None)
                if key in newest:
                    self._warn("the disk is nearly full, so the backup of the newest checkpoint is given up")
                if has_room():
                    return True
        return False

    def _synced_keys(self) -> list[str]:
        return [f"{BACKUP_FOLDER}/{path.name}" for path in (self._folder.path / BACKUP_FOLDER).glob(f"*{KEPT_SUFFIX}")]


def _link(source: Path, target: Path) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True


def _has_contents(path: Path, size: int, expected_fingerprint: int) -> bool:
    try:
        return path.stat().st_size == size and fingerprint(path) == expected_fingerprint
    except OSError:
        return False
