"""Copies what `artifacts` names into the model."""

import filecmp
import glob
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.commands import fill
from orchestrator.node.system.files import contents_of, copy_file, is_free


@dataclass
class CopyResult:
    """What did not go as asked while the artifacts were copied."""

    missing: list[str] = field(default_factory=list)  # patterns that matched nothing
    left_out: list[str] = field(default_factory=list)  # each with its reason
    renamed: list[str] = field(default_factory=list)  # each with its name in the model
    errors: dict[str, OSError] = field(default_factory=dict)  # by match


def copy_artifacts(patterns: list[str], values: Mapping[str, str | list[str]], folder: Path, model: Path) -> CopyResult:
    """Copy the patterns' matches into the model, without overwriting a file.

    A match keeps its path from the first wildcard on, or gets a longer one where that is taken.
    """
    copied = CopyResult()
    for pattern in patterns:
        matches = _matches(pattern, values, folder)
        if not matches:
            copied.missing.append(fill([pattern], values)[0])
        done: set[Path] = set()  # `**` matches a folder, and then all that is in it
        for match, name in matches.items():
            if done.isdisjoint(match.parents) and not _lies_in(match, model):
                done.add(match)
                try:
                    _copy_match(match, name, model, copied)
                except OSError as error:
                    copied.errors[str(match)] = error
    return copied


def _matches(pattern: str, values: Mapping[str, str | list[str]], folder: Path) -> dict[Path, Path]:
    """Return the paths that a pattern matches, each with its name in the model."""
    literal = {name: glob.escape(value) for name, value in values.items() if isinstance(value, str)}
    full = Path(glob.escape(str(folder)), fill([pattern], literal)[0])
    marks = Path("/", fill([pattern], dict.fromkeys(literal, "x"))[0]).parts
    kept = next((len(marks) - index for index, part in enumerate(marks) if glob.has_magic(part)), 1)
    found = map(Path, sorted(glob.glob(str(full), recursive=True)))
    return {match: Path(*(part for part in match.parts[len(full.parts) - kept :] if part != "..")) for match in found}


def _lies_in(match: Path, model: Path) -> bool:
    return model.resolve() in (match.parent.resolve() / match.name / "x").parents


def _copy_match(match: Path, name: Path, model: Path, copied: CopyResult) -> None:
    contents = contents_of(match)
    copied.left_out += contents.left_out
    if not contents.files and os.path.isdir(match) and is_free(model / name):
        (model / name).mkdir(parents=True)
    destination = next(
        destination
        for destination in _destinations(match, name)
        if all(_fits(source, model / destination / inner) for inner, source in contents.files.items())
    )
    for inner, source in contents.files.items():
        if is_free(model / destination / inner):
            copy_file(source, model / destination / inner)
    if destination != name:
        copied.renamed.append(f"{match} is {destination}")


def _destinations(match: Path, name: Path) -> Iterator[Path]:
    """Yield the names to try for a match: its own, then that below more and more of its parent folders."""
    yield name
    folders = match.parent.resolve().parts[1:]
    yield from (Path(*folders[-count:], name) for count in range(1, len(folders) + 1))
    yield from (Path(f"artifacts-{number}", name) for number in itertools.count(1))


def _fits(source: Path, target: Path) -> bool:
    """Whether the target is free, or already has the same contents."""
    return is_free(target) or (os.path.isfile(target) and filecmp.cmp(source, target, shallow=False))
