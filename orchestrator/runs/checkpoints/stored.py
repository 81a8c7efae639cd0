"""What a run's checkpoint store holds, and which of its committed checkpoints are complete there."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.backends.base import CheckpointStore
from orchestrator.contract.checkpoints import (
    STATE_KEY,
    STATE_VERSION,
    Manifest,
    SavedFile,
    manifest_keys,
)
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import PLAN_CHANNEL, PLAN_FILE, STATE_FOLDER
from orchestrator.runs.jobs import RunJobs

_TRIES = 20
_PAUSE_SECONDS = 0.5
_THREADS = 8


@dataclass(frozen=True)
class CompleteCommit:
    """A committed checkpoint of which the store has every file that a resume needs."""

    manifest: Manifest
    keys: dict[str, str]  # where each file is, by its name. Links have no key


@dataclass(frozen=True)
class StoreContents:
    """A snapshot of a store, which a running job goes on changing."""

    store: CheckpointStore
    sizes: dict[str, int]  # by key
    state: dict[str, Any]
    commits: list[Manifest]  # newest first

    @classmethod
    def of(cls, store: CheckpointStore) -> "StoreContents":
        sizes = store.sizes()
        state = _read(store, STATE_KEY) if STATE_KEY in sizes else {}
        if isinstance(version := state.get("version"), int) and version > STATE_VERSION:
            raise OrchestratorError("the checkpoints were written by a later release; upgrade orchestrator")
        records = [_read(store, key) for key in manifest_keys(sizes)] or list(state.get("commits") or ())[::-1]
        commits = []
        for record in records:
            with suppress(KeyError, TypeError, ValueError, AttributeError):  # an older one may be sound
                commits.append(Manifest.from_dict(record))
        return cls(store, sizes, state, [one for one in commits if any(file.save for file in one.files.values())])

    @property
    def is_uploaded(self) -> bool:
        """Whether the agent wrote the store. Otherwise it mirrors the checkpoint folder."""
        return bool(manifest_keys(self.sizes))

    @property
    def plain_files(self) -> list[str]:
        """The files that lie under the names that the script gave them."""
        return [key for key in self.sizes if not key.startswith(f"{STATE_FOLDER}/")]

    def complete_commits(self) -> Iterator[CompleteCommit]:
        """Yield the complete commits, newest first. This reads slices of each file, so take no more than needed."""
        for manifest in self.commits:
            files = {name: file for name, file in manifest.files.items() if not file.link}
            with ThreadPoolExecutor(_THREADS) as pool:
                found = zip(files, pool.map(self._find, files, files.values()), strict=True)
                keys = {name: key for name, key in found if key}
            if all(name in keys for name, file in files.items() if file.save):
                yield CompleteCommit(manifest, keys)

    def listed_key(self, name: str, file: SavedFile) -> str | None:
        """Return where an object of this file's size is, judged by the listing alone."""
        return next((key for key in self._keys(name, file) if self.sizes.get(key) == file.size), None)

    def _keys(self, name: str, file: SavedFile) -> list[str]:
        return [file.key] if self.is_uploaded else [name, file.backup_key]

    def _find(self, name: str, file: SavedFile) -> str | None:
        for key in self._keys(name, file):
            if key in self.sizes and (not file.save or holds(self.store, key, self.sizes[key], file)):
                return key
        return None


def holds(store: CheckpointStore, key: str, size: int | None, file: SavedFile) -> bool:
    """Return True if the object, which has this size, is this version of the file."""
    try:
        return size == file.size and store.fingerprint(key, file.size) == file.fingerprint
    except (FileNotFoundError, NotADirectoryError):
        return False


def take_newest(
    store: CheckpointStore, take: Callable[[StoreContents, CompleteCommit], bool], *, running: bool
) -> CompleteCommit | None:
    """Offer complete commits to `take`, newest first, and return the one that it took, or None.

    `take` returns False, or raises FileNotFoundError, for one that turns out to be damaged, replaced or pruned.
    """
    refused: list[CompleteCommit] = []
    for _ in range(_TRIES):
        contents = StoreContents.of(store)
        if commit := next((one for one in contents.complete_commits() if one not in refused), None):
            with suppress(FileNotFoundError):
                if take(contents, commit):
                    return commit
            refused.append(commit)
        elif running:
            time.sleep(_PAUSE_SECONDS)
        else:
            break
    return None


def none_is_complete(name: str, store: CheckpointStore, *, running: bool) -> OrchestratorError:
    then = "try again after its next save" if running else f"see what is left of them in {store.location}"
    return OrchestratorError(f"no committed checkpoint of {name} is complete in its store; {then}")


def commits_saves(jobs: RunJobs) -> bool:
    """Return True if the run commits its saves. Those of an earlier release, another tool or `guard: false` do not."""
    try:
        return bool(json.loads(jobs.read_staged(PLAN_CHANNEL, PLAN_FILE))["checkpoint_guard"])
    except (OrchestratorError, OSError, KeyError, ValueError):
        return False


def _read(store: CheckpointStore, key: str) -> dict[str, Any]:
    """Return a JSON object from the store, or an empty one if it is damaged or was pruned since the listing."""
    try:
        with store.open(key) as stream:
            return dict(json.load(stream))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
