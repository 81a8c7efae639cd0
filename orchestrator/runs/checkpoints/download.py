"""Downloads a run's newest committed checkpoint, completely or not at all."""

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.backends.archives import Unpacked
from orchestrator.backends.base import FINAL_STATES
from orchestrator.backends.home import write_json
from orchestrator.backends.machine.files import files_below, remove_tree
from orchestrator.contract.checkpoints import WHOLE_FOLDER, Manifest, SavedFile, checksum, fingerprint
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.names import name_some
from orchestrator.contract.progress import Progress
from orchestrator.runs.checkpoints.stored import (
    CompleteCommit,
    StoreContents,
    commits_saves,
    none_is_complete,
    take_newest,
)
from orchestrator.runs.jobs import RunJobs

CHECKPOINT_FOLDER = "checkpoint"
_LISTING = ".checkpoint-files.json"  # beside that folder, so that the next download knows what it may replace


@dataclass(frozen=True)
class DownloadedCheckpoint:
    """Which checkpoint was downloaded, with notes for the user."""

    name: str  # the checkpoint's file or folder, or `.`
    saved: float | None  # None where that was not recorded
    notes: list[str]


def download_checkpoint(jobs: RunJobs, folder: Path, progress: Progress) -> DownloadedCheckpoint:
    """Fill `checkpoint/` in the folder. After an error, the folder is as it was."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder")
    running = jobs.describe().state not in FINAL_STATES
    if not (store := jobs.checkpoint_store()):
        raise OrchestratorError(f"{jobs.run_name} does not sync its checkpoints, so there is none to download")
    contents = StoreContents.of(store)
    if not contents.commits and (not contents.plain_files or commits_saves(jobs)):
        raise _none_committed(jobs.run_name, contents, running)
    try:
        _check_replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".checkpoint-partial-", dir=folder) as hidden:
            download = _CheckpointDownload(Path(hidden).resolve() / CHECKPOINT_FOLDER, progress)
            if contents.commits:
                result = download.newest_commit(jobs.run_name, contents, running)
            else:
                result = download.plain_files(jobs.run_name, contents)
            _check_replaceable(folder)
            names = [name for name, _ in files_below(download.root)]
            with suppress(FileNotFoundError):
                (folder / CHECKPOINT_FOLDER).rename(Path(hidden, "replaced"))
            write_json(folder / _LISTING, names)
            download.root.rename(folder / CHECKPOINT_FOLDER)
    except OSError as error:
        raise OrchestratorError(f"{folder} cannot be written ({error}); choose another folder") from error
    return result


class _CheckpointDownload:
    """Fetches a checkpoint's files into a temporary folder, and verifies them."""

    def __init__(self, root: Path, progress: Progress) -> None:
        self.root = root
        self._progress = partial(progress, "Downloading the checkpoint")
        self._skipped: list[str] = []

    def newest_commit(self, run: str, contents: StoreContents, running: bool) -> DownloadedCheckpoint:
        if not (commit := take_newest(contents.store, self._take, running=running)):
            raise none_is_complete(run, contents.store, running=running)
        newest, taken, notes = contents.commits[0], commit.manifest, self._notes()
        if taken.number < newest.number:
            notes.append(f"{_describe(newest)} is not complete in the store, so this is {_describe(taken)}")
        return DownloadedCheckpoint(taken.name or WHOLE_FOLDER, taken.time or None, notes)

    def plain_files(self, run: str, contents: StoreContents) -> DownloadedCheckpoint:
        names = contents.plain_files
        with suppress(FileNotFoundError):
            self._fetch(contents, dict(zip(names, names, strict=True)), {})
            now = contents.store.sizes()
            if all(now.get(name) == contents.sizes[name] for name in names):
                note = (
                    f"{run} recorded no commits, so this is its whole checkpoint folder, not verified: "
                    "a file that was being written may be truncated"
                )
                return DownloadedCheckpoint(WHOLE_FOLDER, None, [*self._notes(), note])
        raise OrchestratorError(f"{run} saved during the download, and records no commits to check it by; try again")

    def _take(self, contents: StoreContents, commit: CompleteCommit) -> bool:
        files = commit.manifest.files
        self._fetch(contents, commit.keys, {name: file.link for name, file in files.items() if file.link})
        if clashes := [name for name in self._skipped if name in commit.keys and files[name].save]:
            raise OSError(f"this file system cannot hold {name_some(clashes)}")
        return all(_is_intact(self.root / name, files[name]) for name in commit.keys if name not in self._skipped)

    def _fetch(self, contents: StoreContents, keys: Mapping[str, str], links: Mapping[str, str]) -> None:
        remove_tree(self.root)
        self.root.mkdir()
        unpacked, before, total = Unpacked(self.root), 0, sum(contents.sizes[key] for key in keys.values())

        def on_read(done: int) -> None:
            self._progress(min(before + done, total), total)

        for name, key in keys.items():
            with contents.store.open(key, on_read) as stream:
                unpacked.add_file(name, stream)
            before += contents.sizes[key]
            on_read(0)
        for name, target in links.items():
            unpacked.add_link(name, target)
        unpacked.make_links()
        self._skipped = unpacked.skipped

    def _notes(self) -> list[str]:
        names = name_some(self._skipped)
        return [f"left out, for leading outside the checkpoint or clashing: {names}"] if self._skipped else []


def _is_intact(path: Path, file: SavedFile) -> bool:
    if not file.save:
        return True
    matches = (path.stat().st_size, fingerprint(path)) == (file.size, file.fingerprint)
    return matches and (not file.key or checksum(path) == file.checksum)


def _check_replaceable(folder: Path) -> None:
    """Raise UsageError unless `checkpoint/` holds only an earlier download, which is deleted so that two never mix."""
    target, ours = folder / CHECKPOINT_FOLDER, set()
    with suppress(OSError, ValueError, TypeError):
        ours = set(json.loads((folder / _LISTING).read_bytes()))
    if os.path.lexists(target) and (target.is_symlink() or not target.is_dir()):
        raise UsageError(f"{target} exists and is not a folder; move it away, or name another DIR")
    if others := [name for name, _ in files_below(target) if name not in ours]:
        raise UsageError(
            f"{target} would be replaced, but holds files that no download put there ({name_some(others)}); "
            "move them away, or name another DIR"
        )


def _none_committed(run: str, contents: StoreContents, running: bool) -> OrchestratorError:
    if running:
        return OrchestratorError(f"{run} has no committed checkpoint in its store yet; try again after its next save")
    if contents.plain_files:
        return OrchestratorError(
            f"{run} committed no checkpoint, so its files may be half-written; they are in {contents.store.location}"
        )
    return OrchestratorError(f"{run} left no checkpoint; a script must save them in ${{checkpoint_dir}}")


def _describe(manifest: Manifest) -> str:
    name = "" if manifest.name in ("", WHOLE_FOLDER) else f" ({manifest.name})"
    return f"commit {manifest.number}{name}"
