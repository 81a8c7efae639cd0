"""What git knows of a job's source: the files that it tracks, and the commit. Without git, it knows nothing."""

import hashlib
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Commit:
    """The commit that a source was checked out at."""

    hash: str
    is_dirty: bool = False  # a file of it was sent with other contents


def tracked_files(folder: Path) -> list[str]:
    """Return the files that git tracks.

    Files marked assume-unchanged or skip-worktree are left out, as their local edits may hold a password.
    """
    entries = _git(folder, "ls-files", "-z", "-v", "--recurse-submodules").split("\0")
    return [entry[2:] for entry in entries if entry.startswith(("H ", "M "))]


def commit_of(folder: Path, sent: Mapping[str, Path]) -> Commit | None:
    """Return the folder's commit, or None if no commit has any of its files."""
    # `git status` would run the filters that the repository's own settings name, so the files are hashed here.
    entries = [entry.split("\t", 1) for entry in _git(folder, "ls-tree", "-rz", "HEAD").split("\0") if entry]
    if not entries:
        return None
    blobs = {name: head.split()[2] for head, name in entries if head.startswith("100") and name in sent}
    is_dirty = not all(_has_hash(sent[name], blob) for name, blob in blobs.items())
    return Commit(_git(folder, "rev-parse", "HEAD").strip(), is_dirty)


def _has_hash(path: Path, blob: str) -> bool:
    digest = hashlib.new("sha1" if len(blob) == 40 else "sha256", usedforsecurity=False)
    digest.update(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest() == blob


def _git(folder: Path, *arguments: str) -> str:
    # A repository's own settings can name a program to run as its file monitor, or to fetch what a clone lacks.
    git = ["git", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    environment = {**os.environ, "GIT_ALLOW_PROTOCOL": ""}
    try:
        done = subprocess.run(git, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)
