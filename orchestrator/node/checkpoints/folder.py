"""Follows the files in this node's checkpoint folder: their versions, and whether each was closed or torn."""

import contextlib
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.contract.checkpoints import SavedFile, fingerprint
from orchestrator.contract.layout import MARKER_SUFFIXES
from orchestrator.node.checkpoints import inotify
from orchestrator.node.checkpoints.filenames import candidate, is_checkpoint_log, is_note, series_of, step_of
from orchestrator.node.checkpoints.integrity import FileStat, is_complete, mentioned, scan, stat_of
from orchestrator.node.checkpoints.listing import Condition, FileInfo
from orchestrator.node.checkpoints.reads import Reads
from orchestrator.node.system.processes import open_for_writing

MOST_FILES = 40_000
_DEATH_NOTICED_WITHIN = 0.3
_SLOWEST_OPEN = 30.0  # it has to free all of the file that it overwrites
_MOST_SEARCHED = 64  # files in one look, for the names of other checkpoints


@dataclass
class _File:
    stamp: FileStat
    copy: FileInfo
    changed_at: float  # by the kernel's clock, which a rename moves too
    closed_between: tuple[float, float] | None = None  # None while it is open
    was_open: bool = False  # with these very contents
    whole: bool | None = None
    replaced: bool = False  # whether it took the place of another file, rather than overwrite it
    opening_since: float = 0  # when it was first seen empty, with no word of its closing


class CheckpointFolder:
    """Its methods block, and any thread may call them."""

    def __init__(self, path: Path, pattern: str | None, judges: bool) -> None:
        self.path = path
        self.files: dict[str, FileInfo] = {}  # as of the last look
        self.folders: list[str] = []
        self.count = 0  # of the files that matter, even if they are too many to follow
        self.lists_all = True
        self.serial = 0  # grows with every change that the leader should hear of
        self.reads = Reads()
        self.was_read: bool | None = None  # None if that cannot be known
        self._pattern = pattern
        self._judges = judges
        self._lock = threading.RLock()
        self._inotify = inotify.Inotify(path)
        self._known: dict[str, _File] = {}
        self._writes: Counter[str] = Counter()  # so far
        self._closes: Counter[str] = Counter()  # since the last look
        self._created: set[str] = set()  # since the last look
        self._placed: dict[
            str, tuple[FileStat, int, bool | None]
        ] = {}  # not by the script: when written, whether whole
        self._endings: list[tuple[float, Collection[str] | None]] = []  # with the files that each may have cut short
        self._interrupted: dict[str, FileStat | None] = {}  # the files that were open at a signal
        self._looked_at = 0.0
        self._news: object = None
        self.note_download(None)

    def begin_attempt(self) -> None:
        with self._lock:
            self.look()
            self._hear()  # that look's own reading
            self._interrupted, self.was_read = {}, None
            self._writes = Counter({name: copy.writes for name, copy in self.files.items()})
            self.reads = Reads(name for name in self.files if candidate(name, self._pattern) or not is_note(name))

    def wait_for_a_change(self) -> None:
        """Or for long enough that one may have gone unannounced."""
        conditions = {copy.condition for copy in self.files.values() if copy.written}
        unsettled = "unsure" in conditions or self._inotify.misses_events
        deadline = time.monotonic() + (0.1 if unsettled else 0.25 if "open" in conditions else 1)
        while (left := deadline - time.monotonic()) > 0:
            self._inotify.wait(left)
            if self._hear():
                return
            time.sleep(0.01)

    def note_signal(self) -> None:
        """Before the ranks get one, which may leave a save unfinished however they exit. It does not block."""
        self._interrupted = self._interrupted | {
            name: stat_of(self.path / name) for name in open_for_writing(self.path)
        }

    def note_ending(self, is_death: bool) -> None:
        """It does not block."""
        self._endings.append((time.time(), None if is_death else set(self._interrupted)))

    def note_placed(self, name: str, file: SavedFile) -> None:
        """The agent put it there, whole."""
        with self._lock:
            if stamp := stat_of(self.path / name):
                self._placed[name] = stamp, file.written, True
                self._known.pop(name, None)

    def note_download(self, files: Mapping[str, SavedFile] | None) -> None:
        """Those of a manifest are known to be whole. Without one, all are as from SageMaker's own download."""
        with self._lock:
            self._placed = {name: (stamp, 0, None) for name, stamp in scan(self.path)[0].items()}
            for name, file in (files or {}).items():
                self.note_placed(name, file)

    def touch(self, names: Collection[str]) -> None:
        """Has SageMaker upload them again, without making them new versions."""
        with self._lock:
            for name in self._known.keys() & set(names):
                known, path = self._known[name], self.path / name
                if stat_of(path) == known.stamp:
                    os.utime(path)
                    known.stamp, known.changed_at = stat_of(path) or known.stamp, os.lstat(path).st_ctime

    def stamp_holding(self, name: str, file: SavedFile) -> FileStat | None:
        """Its stamp, if that version is in place."""
        known = self._known.get(name)
        holds = known and known.copy.holds(file) and stat_of(self.path / name) == known.stamp
        return known.stamp if known and holds else None

    def was_replaced(self, name: str) -> bool:
        return name in self._known and self._known[name].replaced

    def changed_at(self, name: str) -> float:
        """0 for a file that has not changed since it came from S3."""
        return self._known[name].changed_at if name in self._known else 0

    def look(self) -> None:
        with self._lock:
            self._hear()
            began = time.time()
            stamps, folders = scan(self.path)
            self.lists_all = len(stamps) <= MOST_FILES
            if not self.lists_all and self._pattern:
                stamps = {name: stamp for name, stamp in stamps.items() if candidate(name, self._pattern)}
            self.count = len(stamps)
            if self.count > MOST_FILES:
                stamps, folders = {}, []
            self._inotify.watch(["", *folders])
            self._update(stamps)
            self._looked_at, now = began, time.time()
            self.files = {
                n: each.copy._replace(condition=self._condition(n, each, now)) for n, each in self._known.items()
            }
            self.folders = folders
            is_read = self.reads.any({name for name, copy in self.files.items() if copy.condition == "open"})
            self.was_read = is_read or (None if self._inotify.misses_events or not self._judges else False)
            quiet = {n for n, c in self.files.items() if c.condition == "open" or is_checkpoint_log(n, self._pattern)}
            news = {name: None if name in quiet else copy for name, copy in self.files.items()}, folders, self.was_read
            self.serial += news != self._news
            self._news = news

    def _hear(self) -> bool:
        """Whether anything happened that calls for a look."""
        with self._lock:
            matters, now = False, time.time()
            for name, kind in self._inotify.read():
                self.reads.hear(name, kind, now)
                is_listing = kind & inotify.IS_FOLDER and kind & (inotify.OPEN | inotify.CLOSE_NOWRITE)
                if is_listing or name.endswith(MARKER_SUFFIXES) or is_checkpoint_log(name, self._pattern):
                    continue
                matters |= not kind & inotify.CLOSE_NOWRITE
                if kind & (inotify.CLOSE_WRITE | inotify.MOVED_TO):
                    self._closes[name] += 1
                elif kind & inotify.CREATE:
                    self._created.add(name)
            return matters

    def _update(self, stamps: Mapping[str, FileStat]) -> None:
        self._known = {name: known for name, known in self._known.items() if name in stamps}
        changed = [
            n
            for n in stamps
            if n not in self._known or self._known[n].stamp != stamps[n] or not self._known[n].closed_between
        ]
        matters = any(not is_checkpoint_log(name, self._pattern) for name in changed)
        writing = open_for_writing(self.path) if matters else set()
        self._hear()  # whatever is not open now has told of its closing
        closes, self._closes = self._closes, Counter()
        steps = {step.path for name in (stamps if matters else ()) if (step := step_of(name, self._pattern))}
        for number, name in enumerate(changed):
            with contextlib.suppress(OSError):
                is_open = name in writing and not is_checkpoint_log(name, self._pattern)
                searched = steps if number < _MOST_SEARCHED else set()
                self._known[name] = self._describe(name, stamps[name], is_open, closes[name], searched)
        for name in closes.keys() & self._known.keys():  # those that were written again meanwhile count next time
            known = self._known[name]
            if not known.closed_between or stat_of(self.path / name) != known.stamp:
                self._closes[name] += closes[name]
        self._created.clear()

    def _describe(self, name: str, stamp: FileStat, is_open: bool, closes: int, steps: set[str]) -> _File:
        path, before = self.path / name, self._known.get(name)
        placed, written, whole = self._placed.get(name, (None, 0, None))
        if placed != stamp:
            written, whole = max(stamp.modified, 1), None
        known = _File(stamp, FileInfo(stamp.size, 0, written, "open", self._writes[name]), 0)
        known.changed_at = os.lstat(path).st_ctime if written or whole else 0
        if before:
            known.replaced = before.stamp.inode != stamp.inode or (before.replaced and not before.closed_between)
        known.was_open = is_open or bool(before and before.stamp == stamp and before.was_open)
        known.was_open |= self._interrupted.get(name) == stamp
        if placed != stamp and not stamp.size and not closes:
            known.opening_since = self._opening_since(name, stamp)
        if is_open or time.time() < known.opening_since + _SLOWEST_OPEN:
            return known
        if path.is_symlink():
            copy, whole = FileInfo(0, 0, written, link=self._link_of(path)), True
        elif is_checkpoint_log(name, self._pattern):
            copy, whole = FileInfo(stamp.size, 0, written), True
        else:
            copy = FileInfo(stamp.size, fingerprint(path), written, mentions=self._mentions(name, steps))
            whole = whole or not self._judges or is_complete(path)
            if stat_of(path) != stamp:
                return known
        self._writes[name] += max(closes, 1) if placed != stamp else 0
        known.copy, known.whole = copy._replace(writes=self._writes[name]), whole
        known.closed_between = max(self._looked_at, stamp.modified / 1e9), time.time()
        return known

    def _opening_since(self, name: str, empty: FileStat) -> float:
        """open() creates or empties a file before it shows among a process's descriptors. 0 if that cannot be told."""
        if self._inotify.misses_events or is_checkpoint_log(name, self._pattern) or (self.path / name).is_symlink():
            return 0
        before = self._known.get(name)
        if before and before.stamp.inode == empty.inode:
            return time.time() if before.stamp.size else before.opening_since
        return time.time() if name in self._created else 0

    def _condition(self, name: str, known: _File, now: float) -> Condition:
        if not known.closed_between:
            return "open"
        if known.whole is False:
            return "torn"
        if not self._judges or (known.whole and not known.was_open):
            return "closed"
        if not known.copy.written:
            return "unsure"
        earliest, latest = (
            known.closed_between[0] - _DEATH_NOTICED_WITHIN,
            known.closed_between[1] + _DEATH_NOTICED_WITHIN,
        )
        if any(earliest <= at <= latest and (names is None or name in names) for at, names in self._endings):
            return "torn" if known.was_open else "unsure"
        return "closed" if now > latest else "open" if known.was_open else "unsure"

    def _link_of(self, path: Path) -> str:
        """Relative where it stays in the folder, so that it holds on any node."""
        target = os.readlink(path)
        for root in (self.path, self.path.resolve()):
            if Path(target).is_relative_to(root):
                return os.path.relpath(target, root / path.parent.relative_to(self.path))
        return target

    def _mentions(self, name: str, steps: set[str]) -> tuple[str, ...]:
        own = step_of(name, self._pattern)
        others = {path for path in steps if not own or path != own.path}
        if not others:
            return ()
        series = {re.escape(series_of(os.path.basename(path))).replace("\\#", "[0-9]+") for path in others}
        found = mentioned(self.path / name, re.compile(os.fsencode("|".join(sorted(series)))))
        return tuple(sorted(path for path in others if os.path.basename(path) in found))
