"""Lists, copies and moves files, never over anything that is there."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.layout import IGNORED_SUFFIX, MARKER_SUFFIXES, STATE_FOLDER


@dataclass
class FolderContents:
    """What a copy of a file or folder holds, with all links followed."""

    files: dict[Path, Path] = field(default_factory=dict)  # sources, by their path in the copy
    left_out: list[str] = field(default_factory=list)  # each with its reason


def list_files(folder: Path) -> list[str]:
    """Return the relative paths of the files and links below a folder. No link is followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in files + links]
    return sorted(found)


def list_folders(folder: Path) -> set[str]:
    return {os.path.relpath(parent, folder) for parent, _, _ in os.walk(folder)}


def contents_of(source: Path) -> FolderContents:
    """Return what a copy of a file or folder would hold, without SageMaker's markers and the agent's own folder."""
    contents = FolderContents()
    pending = [(source, set(source.parent.resolve().joinpath("x").parents))]
    for path, above in pending:
        if path.name == STATE_FOLDER or path.name.endswith((*MARKER_SUFFIXES, IGNORED_SUFFIX)):
            continue
        if os.path.isfile(path):
            contents.files[path.relative_to(source)] = path
        elif not os.path.exists(path):
            target = f"links to {os.readlink(path)}, which " if path.is_symlink() else ""
            contents.left_out.append(f"{path} {target}does not exist")
        elif not path.is_dir():
            contents.left_out.append(f"{path} is neither a file nor a folder")
        elif path.is_symlink() and path.resolve() in above:
            contents.left_out.append(f"{path} links to a folder that it lies in")
        else:
            pending += [(entry, above | {path.resolve()}) for entry in sorted(path.iterdir())]
    return contents


def is_free(path: Path) -> bool:
    """Whether a file can be put there without replacing anything, or writing through a link."""
    if os.path.lexists(path):
        return False
    nearest = next(parent for parent in path.parents if os.path.lexists(parent))
    return nearest.is_dir() and not nearest.is_symlink()


def free_name(path: Path) -> Path:
    """Append underscores to a path until nothing has that name."""
    while os.path.lexists(path):
        path = path.with_name(f"{path.name}_")
    return path


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, making its folder. A copy that fails leaves no partial file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy2(source, target)
    except OSError:
        target.unlink(missing_ok=True)
        raise


def replace_link(link: Path) -> list[str]:
    """Replace a link with a copy of its target. Return what had to be left out, which may be the link itself."""
    contents = contents_of(link)
    with tempfile.TemporaryDirectory(dir=link.parent) as folder:
        copy = Path(folder, "copy")
        for name, source in contents.files.items():
            copy_file(source, copy / name)
        link.unlink()
        if contents.files:
            copy.rename(link)
    return contents.left_out


def move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)


def remove_empty_folders(folder: Path, keep: Collection[str] = (".",)) -> None:
    for parent, _, _ in os.walk(folder, topdown=False):
        if os.path.relpath(parent, folder) not in keep and not os.listdir(parent):
            os.rmdir(parent)
