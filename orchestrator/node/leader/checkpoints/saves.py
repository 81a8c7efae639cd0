"""Groups the files that changed since the last commit into saves, and tells which saves are complete. No I/O.

A *save* is the files that a script writes for one checkpoint, on all nodes. Scripts do not say which those are, so
files that were committed together are expected together again. Each needs a *counterpart*, which is the same name
written anew, or the same name with other numbers. A file's *rounds* are how often it has been saved since the last
commit, and files are split into separate saves once one is two rounds ahead of another.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.contract.checkpoints import SavedFile
from orchestrator.node.checkpoints.filenames import is_sidecar, resume_match, series_of, step_of
from orchestrator.node.checkpoints.listing import FileInfo

_WRITTEN_AT_ONCE = 4096  # bytes; a file this small is empty or complete
_LEFT_OPEN_AFTER = 5.0  # seconds by which a file that is never closed must precede a save to be no part of it
_SLOWEST_REPORT = 10.0  # seconds that a node may take to report a file
_ROUNDS_TO_SPLIT_OFF_STEPS = 4


class Change(NamedTuple):
    """A file that differs from the last commit."""

    host: str
    info: FileInfo
    writes: int  # since the last commit
    first_seen: float
    last_seen: float  # when it last changed, on any node
    finished: bool  # false while any node has it open or partial


@dataclass
class Save:
    """Changed files that belong together."""

    changes: dict[str, Change]  # of a numbered series, only the newest step
    earlier: dict[str, Change] = field(default_factory=dict)  # the steps before that one, which were never committed
    counterparts: dict[str, SavedFile] = field(default_factory=dict)  # in the last commit, if it has any
    rounds: dict[str, float] = field(default_factory=dict)  # how often each of those has been saved since
    deleted_at: float = 0  # when the script last deleted one of its files
    joins: int = 0  # the committed save that these files are a late part of
    complete: bool = False  # all are closed, and none of the expected files is missing

    @property
    def finished(self) -> bool:
        return all(change.finished for change in self.changes.values())

    @property
    def closed(self) -> bool:
        """Whether all files are certainly closed. `finished` also accepts those that are `unsure`."""
        return all(change.info.condition == "closed" for change in self.changes.values())

    @property
    def files(self) -> dict[str, SavedFile]:
        return {name: change.info.saved_on(change.host) for name, change in self.changes.items()}

    @property
    def last_change(self) -> float:
        return max(self.deleted_at, *(change.last_seen for change in self.changes.values()))


class SaveGrouper:
    """Groups changes into saves, by what it has seen of them since the last commit."""

    def __init__(self, pattern: str | None) -> None:
        self._pattern = pattern
        self._writes: dict[str, int] = {}  # since the last commit, even of files that are deleted now
        self._deleted_at: dict[str, float] = {}
        self._sizes: dict[tuple[str, int], set[int]] = defaultdict(set)  # when each series had a file of each size
        # By series and number, the files seen in each step since the last commit, even if it has been pruned since.
        self._steps: dict[str, dict[tuple[int, ...], set[str]]] = defaultdict(dict)

    def observe(self, changes: Mapping[str, Change], now: float) -> None:
        """Record the changes' writes, sizes and steps, which still count after the script has deleted a file."""
        for name in sorted(changes, key=lambda name: (changes[name].first_seen, changes[name].info.written, name)):
            self._writes[name] = changes[name].writes
            if changes[name].finished:
                self._sizes[series_of(name), changes[name].info.size].add(changes[name].info.written)
            if step := step_of(name, self._pattern):
                self._steps[step.series].setdefault(step.number, set()).add(name)
        self._deleted_at = {name: self._deleted_at.get(name, now) for name in self._writes.keys() - changes.keys()}
        for series, steps in self._steps.items():
            while len(steps) > 1 and changes.keys().isdisjoint(steps[next(reversed(steps))]):
                steps.popitem()  # the script has deleted it again
            if not any(changes[name].info.written for names in steps.values() for name in names if name in changes):
                self._steps[series] = dict(sorted(steps.items()))  # from S3, which keeps no order

    def forget(self, save: Save) -> None:
        """Drop what was recorded of a save that is now committed, and of the steps before it."""
        done = save.rounds.keys() | save.changes.keys()
        for step in {step for name in save.changes if (step := step_of(name, self._pattern))}:
            steps = self._steps[step.series]
            while step.number in steps:
                done |= steps.pop(next(iter(steps)))
        self._sizes.clear()
        for name in done:
            self._writes.pop(name, None)
            self._deleted_at.pop(name, None)

    def find(self, changes: Mapping[str, Change], committed: Mapping[str, SavedFile]) -> Iterator[Save]:
        """Yield each save as it stands, and then without its newest step, which may have only just begun."""
        for counterparts, own in self._group_by_counterparts(changes, committed):
            steps = {series: list(self._steps[series]) for series in self._series(own)}
            yield from self._split_into_saves(counterparts, own, steps)
            longest = max(steps.values(), key=len) if steps else []
            if len(longest) > 1:
                without_newest = {series: [n for n in numbers if n != longest[-1]] for series, numbers in steps.items()}
                yield from self._split_into_saves(counterparts, own, without_newest)

    def _group_by_counterparts(
        self, changes: Mapping[str, Change], committed: Mapping[str, SavedFile]
    ) -> Iterator[tuple[dict[str, SavedFile], dict[str, Change]]]:
        """Yield the files of each committed save with the changes that renew them. New files have no counterparts."""
        members: dict[int, dict[str, SavedFile]] = defaultdict(dict)
        newest: dict[str, int] = {}  # the last save that had a file of each series
        for name, file in committed.items():
            if file.save:
                members[file.save][name] = file
                newest[self._series_of(name)] = max(file.save, newest.get(self._series_of(name), 0))
                newest.setdefault(self._folder_of(name), file.save)
        newest.pop("", None)
        grouped: dict[int, dict[str, Change]] = defaultdict(dict)
        for name, change in changes.items():
            in_place = name in committed and not step_of(name, self._pattern)
            save = newest.get(self._series_of(name)) or newest.get(self._folder_of(name), 0)
            grouped[committed[name].save if in_place else save][name] = change
        if new := grouped.get(0):
            # Leave out a file that stays open while checkpoints come and go, such as a database or a log.
            latest = max((change.last_seen for change in new.values() if change.finished), default=0)
            for name, change in list(new.items()):
                is_early = change.first_seen + _LEFT_OPEN_AFTER < latest
                if is_early and not change.writes and not step_of(name, self._pattern):
                    del new[name]
        return ((members.get(save, {}), grouped[save]) for save in sorted(grouped))

    def _split_into_saves(
        self, counterparts: dict[str, SavedFile], changes: dict[str, Change], steps: Mapping[str, list[tuple[int, ...]]]
    ) -> Iterator[Save]:
        """Yield the saves within one group of changes, and judge whether each is complete."""
        newest, earlier, numbers = {}, {}, {series: set(step_numbers) for series, step_numbers in steps.items()}
        for name, change in changes.items():
            step = step_of(name, self._pattern)
            if not step or [step.number] == steps[step.series][-1:]:
                newest[name] = change
            elif step.number in numbers[step.series]:
                earlier[name] = change
        expected = counterparts or self._expected_of_first_save(newest, steps)
        rounds = self._count_rounds(expected, newest, steps)
        parts = self._split_by_rounds(rounds, expected, newest)
        part_of = {name: index for index, part in enumerate(parts) for name in part}
        by_series = {self._series_of(name): index for name, index in part_of.items()}
        for index, part in enumerate(parts):
            own = {
                name: change
                for name, change in newest.items()
                if part_of.get(name, by_series.get(self._series_of(name), len(parts) - 1)) == index
            }
            if not own:
                continue
            before = {n: c for n, c in earlier.items() if by_series.get(self._series_of(n), len(parts) - 1) == index}
            save = Save(
                own, before, {name: counterparts[name] for name in part if counterparts}, {n: rounds[n] for n in part}
            )
            save.deleted_at = max((self._deleted_at.get(name, 0) for name in part), default=0)
            needed = {name: expected[name] for name in part if not expected[name].optional}
            counts = {rounds[name] for name in needed}
            rewrites = {own[name].writes for name in needed.keys() & own.keys()}
            # With no commit to go by, it takes a second round to show what a save consists of.
            least_rounds = 1 if counterparts else 2
            is_even = len(rewrites) <= 1 and len(counts) == 1 and min(counts) % 1 == 0 and min(counts) >= least_rounds
            is_there = not counterparts or all(
                name not in self._deleted_at or step_of(name, self._pattern) for name in needed
            )
            save.complete = is_even and is_there and save.finished and self._seem_complete(own, needed)
            yield save

    def _expected_of_first_save(
        self, newest: Mapping[str, Change], steps: Mapping[str, list[tuple[int, ...]]]
    ) -> dict[str, SavedFile]:
        """Return what to expect of a first save: its own files, and in a series those of the fullest step so far.

        Their size is -1, as none is known.
        """
        names = [name for name in (*newest, *self._deleted_at) if not step_of(name, self._pattern)]
        for series, numbers in steps.items():
            steps_so_far = [self._steps[series][number] for number in numbers]
            fullest = max(steps_so_far, key=len) if numbers else set()
            names += fullest
        times = {name: change.info.written for name, change in newest.items()}
        began = min((time for name, time in times.items() if not is_sidecar(name)), default=0)
        return {n: SavedFile(-1, 0, optional=is_sidecar(n) and times.get(n, began) < began) for n in names}

    def _count_rounds(
        self,
        counterparts: Mapping[str, SavedFile],
        newest: Mapping[str, Change],
        steps: Mapping[str, list[tuple[int, ...]]],
    ) -> dict[str, float]:
        """Return how often each expected file has been saved. A fraction means that a round is under way."""
        needed = Counter(series_of(name) for name, file in counterparts.items() if not file.optional)
        written = Counter(map(series_of, newest))
        renamed = Counter(series_of(name) for name in newest if name not in counterparts)
        rounds: dict[str, float] = {}
        for name in counterparts:
            series = series_of(name)
            if step := step_of(name, self._pattern):
                lacks_files = written[series] < needed[series]  # then the newest step counts as half a round
                rounds[name] = max(len(steps.get(step.series, ())) - lacks_files / 2, 0)
            else:
                rounds[name] = newest[name].writes if name in newest else renamed[series] / max(needed[series], 1)
            if name in self._deleted_at and not step:
                rounds[name] = self._writes[name]
        return rounds

    def _split_by_rounds(
        self, rounds: Mapping[str, float], counterparts: Mapping[str, SavedFile], changes: Mapping[str, Change]
    ) -> list[list[str]]:
        """Split the expected files where some have fallen two rounds behind the others."""

        def is_left_behind(behind: list[str], ahead: list[str]) -> bool:
            """Tell a file that is no longer saved from one whose node is only slow to report.

            A node is not slow if it has also reported one of the files that are ahead.
            """
            behind_hosts, ahead_hosts = (
                {(changes.get(n) or counterparts[n]).host for n in names} - {""} for names in (behind, ahead)
            )
            # The count of a deleted file is out of date.
            is_gone = any(name in self._deleted_at and counterparts[name].size >= 0 for name in behind)
            is_other_series = set(map(series_of, behind)).isdisjoint(map(series_of, ahead))
            if behind_hosts <= ahead_hosts and not is_gone and is_other_series:
                return True
            seconds = max((changes[n].last_seen - changes[n].first_seen for n in ahead if n in changes), default=0)
            return seconds >= _SLOWEST_REPORT and 3 * rounds[behind[-1]] <= rounds[ahead[0]]

        parts: list[list[str]] = []
        for index, name in enumerate(names := sorted(rounds, key=rounds.__getitem__)):
            if not parts or (rounds[name] - rounds[parts[-1][-1]] >= 2 and is_left_behind(parts[-1], names[index:])):
                parts.append([])
            parts[-1].append(name)
        if max(rounds.values(), default=0) < _ROUNDS_TO_SPLIT_OFF_STEPS:
            return parts
        # A step that was pruned before any poll saw it leaves its series one round behind for good.
        halves = (
            [n for n in part if bool(step_of(n, self._pattern)) is is_step]
            for part in parts
            for is_step in (True, False)
        )
        return list(filter(None, halves))

    def _folder_of(self, name: str) -> str:
        """Return the folder above this file that `resume.from` matches, in which all belongs together, or ""."""
        path = resume_match(name, self._pattern)
        return f"{path}/" if path and path != name else ""

    def _series(self, names: Iterable[str]) -> set[str]:
        return {step.series for name in names if (step := step_of(name, self._pattern))}

    def _series_of(self, name: str) -> str:
        """Return a file's series. All files of a numbered folder share the folder's."""
        step = step_of(name, self._pattern)
        return step.series if step else series_of(name)

    def _seem_complete(self, changes: Mapping[str, Change], counterparts: Mapping[str, SavedFile]) -> bool:
        """Return whether no file seems truncated.

        A file of unknown format that a kill may have closed must be as long as its counterpart.
        """
        sizes = {(series_of(name), file.size) for name, file in counterparts.items() if file.size >= 0}
        sizes = sizes or {(series, size) for (series, size), times in self._sizes.items() if size and len(times) > 1}
        needed = set(map(series_of, counterparts))
        large = {series for series, size in (*sizes, *self._sizes) if size >= _WRITTEN_AT_ONCE}
        return all(
            change.info.condition == "closed"
            or (series_of(name), change.info.size) in sizes
            or (0 < change.info.size < _WRITTEN_AT_ONCE and series_of(name) not in large)
            or (series_of(name) not in needed and is_sidecar(name))
            for name, change in changes.items()
        )
