"""Walking, copying and deleting trees of files."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.contract.layout import IGNORED_SUFFIX


def files_below(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files and links, with their names below the folder. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        for name in files + [name for name in folders if os.path.islink(os.path.join(parent, name))]:
            path = Path(parent, name)
            yield path.relative_to(folder).as_posix(), path


def copy_atomically(source: Path, target: Path) -> None:
    """Copy a file without ever leaving a partial one under the final name. A link is copied as a link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{IGNORED_SUFFIX}")
    try:
        shutil.copy(source, partial, follow_symlinks=False)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    """Remove as much of the tree as possible, read-only folders included."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        unlock_folders(folder)
        shutil.rmtree(folder, ignore_errors=True)


def unlock_folders(folder: Path) -> None:
    """Make every folder writable, since nothing can be moved out of one that a script has left read-only."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        for entry in os.scandir(folder):
            if entry.is_dir(follow_symlinks=False):
                unlock_folders(Path(entry.path))
