"""Choose the files of the source bundle, and write them as a reproducible archive."""

import functools
import gzip
import heapq
import io
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from orchestrator.contract.errors import UsageError
from orchestrator.job.request.git import tracked_files
from orchestrator.job.text import read_lines

BIG_BUNDLE = 50_000_000  # bytes

_OWN_IGNORE_FILES = (".orchestratorignore",)
_IGNORE_FILES = (".gitignore", *_OWN_IGNORE_FILES)  # the later one wins
_EXCLUDED_BY_DEFAULT = GitIgnoreSpec.from_lines(
    [".env", ".env.*", ".venv/", "__pycache__/", ".ipynb_checkpoints/", ".DS_Store"]
)

# Each ignore file that applies, outermost first, with the folder that its patterns are relative to.
_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


def source_files(folder: Path) -> dict[str, Path]:
    """Return the files to send, by their names in the bundle, sorted.

    Links are followed, since their targets would be missing on the node.
    """
    files = dict(_walk(folder, folder, _inherited_rules(folder, _IGNORE_FILES), ()))
    is_ignored = _matcher(folder, _OWN_IGNORE_FILES)
    for name in tracked_files(folder):
        if name not in files and not is_ignored(name) and os.path.isfile(folder / name):
            files[name] = folder / name
    return dict(sorted(files.items()))


def all_files(folder: Path) -> dict[str, Path]:
    """Return all the files of an input, by name, sorted. No ignore rules apply to data."""
    return dict(sorted(_walk(folder, folder, None, ()))) if folder.is_dir() else {folder.name: folder}


def is_excluded(folder: Path, name: str) -> bool:
    """Return whether the ignore rules keep this name out of the bundle."""
    return _matcher(folder, _IGNORE_FILES)(name) and (
        _matcher(folder, _OWN_IGNORE_FILES)(name) or name not in tracked_files(folder)
    )


def write_bundle(files: Mapping[str, Path | bytes], output: IO[bytes]) -> None:
    """Write a .tar.gz that depends on nothing but the files' names, contents and executable bits."""
    with (
        gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=output, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.mtime = 946684800  # any fixed date, but pip cannot build a wheel of files from before 1980
            if isinstance(contents, bytes):
                entry.size = len(contents)
                archive.addfile(entry, io.BytesIO(contents))
                continue
            with contents.open("rb") as file:
                status = os.fstat(file.fileno())
                entry.size, entry.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
                archive.addfile(entry, file)


def size_warning(files: Mapping[str, Path]) -> str | None:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if (total := sum(sizes.values())) < BIG_BUNDLE:
        return None
    largest = ", ".join(f"{name} ({sizes[name] / 1e6:,.1f} MB)" for name in heapq.nlargest(5, sizes, sizes.__getitem__))
    return (
        f"The source is {total / 1e6:,.0f} MB; its largest files are {largest}. "
        "List what the job does not need in .orchestratorignore, and send data as inputs."
    )


def _walk(root: Path, folder: Path, rules: _Rules | None, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):  # a link back to a folder that holds it
        return
    if rules is not None:
        rules += _rules_in(folder, _IGNORE_FILES)
    with os.scandir(folder) as scan:
        entries = [(Path(entry.path), os.path.isdir(entry)) for entry in scan]
    for path, is_folder in entries:
        if rules is not None and _is_ignored(path, is_folder, rules):
            continue
        if is_folder:
            yield from _walk(root, path, rules, (*above, real))
        elif os.path.isfile(path):  # not a socket, a pipe or a broken link
            yield path.relative_to(root).as_posix(), path


def _matcher(folder: Path, ignore_files: Sequence[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a name is ignored, by itself or with a folder above it."""

    @functools.cache
    def rules_within(path: Path) -> _Rules | None:
        """Return the rules that apply within a folder, or None if the folder is ignored."""
        if path == folder:
            return _inherited_rules(folder, ignore_files) + _rules_in(folder, ignore_files)
        rules = rules_within(path.parent)
        return None if rules is None or _is_ignored(path, True, rules) else rules + _rules_in(path, ignore_files)

    def is_ignored(name: str) -> bool:
        path = folder / name
        if path == folder:
            return False
        rules = rules_within(path.parent)
        return rules is None or _is_ignored(path, path.is_dir(), rules)

    return is_ignored


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    if path.name == ".git" or (is_folder and any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))):
        return True
    slash = "/" if is_folder else ""
    for base, spec in reversed(rules):
        if (ignored := spec.check_file(path.relative_to(base).as_posix() + slash).include) is not None:
            return ignored
    return _EXCLUDED_BY_DEFAULT.match_file(path.name + slash)


def _inherited_rules(folder: Path, ignore_files: Sequence[str]) -> _Rules:
    """Return the enclosing repository's rules, unless they ignore the folder itself, which the user asked for."""
    repository = next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), folder)
    rules: _Rules = ()
    for part in folder.relative_to(repository).parts:
        rules += _rules_in(repository, ignore_files)
        repository /= part
        if _is_ignored(repository, True, rules):
            return ()
    return rules


def _rules_in(folder: Path, ignore_files: Sequence[str]) -> _Rules:
    rules = []
    for path in filter(os.path.isfile, (folder / name for name in ignore_files)):
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(read_lines(path))))
        except ValueError as error:
            raise UsageError(f"{path} has a pattern that cannot be read ({error}); correct it") from error
    return tuple(rules)
