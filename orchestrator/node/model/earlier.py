"""Keeps the model files of failed attempts, as a script that saves only when it improves may have its best there."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.layout import Layout
from orchestrator.node.system.files import (
    free_name,
    is_free,
    list_files,
    list_folders,
    move_files,
    remove_empty_folders,
)


@dataclass(frozen=True)
class _Version:
    """One attempt's version of a model file, stashed in the output."""

    attempt: int
    folder: Path  # in the output
    partial: bool
    empty: bool

    def path_of(self, name: str) -> str:
        """Return the file's path relative to the output."""
        return "/".join([*self.folder.parts[-2:], name])


@dataclass
class RestoreResult:
    """What became of the stashed files. Those that stay behind are named by their path in the output."""

    restored: dict[str, int] = field(default_factory=dict)  # with the attempt that each is from
    partial: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)  # a file has the name of their folder, or the reverse


class EarlierModels:
    """Stashes each failed attempt's model files in the output, and restores them after the last attempt."""

    def __init__(self, layout: Layout, is_partial: Callable[[str], bool]) -> None:
        """`is_torn` is asked about a file of the latest attempt, while that is still in the model folder."""
        self._model = layout.model
        self._output = layout.output
        self._is_partial = is_partial
        self._versions: dict[str, list[_Version]] = {}  # by name, oldest first
        self._attempt: int | None = None  # whose files are in the model folder
        self._files_before: dict[str, int] = {}
        self._folders_before: set[str] = set()

    def begin_attempt(self, number: int) -> None:
        """Remember the folder's contents, to tell later what this attempt wrote."""
        self._attempt = number
        self._files_before, self._folders_before = self._mtimes(), list_folders(self._model)

    def stash(self) -> None:
        """Move what the attempt wrote to the output. Its folders go too: scripts take an empty one for a save."""
        if self._attempt is not None:
            self._move_out(self._attempt, self._written())
            remove_empty_folders(self._model, keep=self._folders_before)
            self._attempt = None

    def restore(self, finished: bool, seen: Collection[str]) -> RestoreResult:
        """Restore the newest complete version of each stashed file that the model lacks.

        `finished` says that the last attempt ran to its end, and `seen` has the files that existed during it.
        """
        if not finished and self._attempt is not None:
            replaceable = [
                name for name in self._written() if not all(old.partial for old in self._versions.get(name, ()))
            ]
            self._move_out(
                self._attempt, [name for name in replaceable if self._is_partial(name) or self._is_empty(name)]
            )
        result, present = RestoreResult(), set(list_files(self._model))
        for name, versions in self._versions.items():
            # A kill just after `open` leaves an empty file, which no format proves to be truncated.
            best = max(versions, key=lambda version: (not version.partial, not version.empty, version.attempt))
            if name in present or not os.path.lexists(best.folder / name):
                continue
            newer = [version for version in versions if version.partial and version.attempt >= best.attempt]
            result.partial += [version.path_of(name) for version in newer]
            if best.partial:
                continue
            if finished and name in seen:  # an interrupted attempt may have been about to save it anew
                result.removed.append(best.path_of(name))
            elif not is_free(self._model / name):
                result.blocked.append(best.path_of(name))
            else:
                move_files([name], best.folder, self._model)
                result.restored[name] = best.attempt
        for folder in {version.folder for versions in self._versions.values() for version in versions}:
            remove_empty_folders(folder.parent, keep=())
        self._versions = {}
        return result

    def _move_out(self, attempt: int, names: Collection[str]) -> None:
        folder = free_name(self._output / f"attempt-{attempt}") / "model"
        for name in names:
            version = _Version(attempt, folder, self._is_partial(name), self._is_empty(name))
            self._versions.setdefault(name, []).append(version)
        move_files(names, self._model, folder)

    def _is_empty(self, name: str) -> bool:
        return (self._model / name).lstat().st_size == 0

    def _written(self) -> list[str]:
        return [name for name, mtime in self._mtimes().items() if self._files_before.get(name) != mtime]

    def _mtimes(self) -> dict[str, int]:
        return {name: (self._model / name).lstat().st_mtime_ns for name in list_files(self._model)}
