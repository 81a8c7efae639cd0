"""Opens a checkpoint folder with state version 1, which kept the last complete copy of each file under its name."""

import os
import shutil
from pathlib import Path

from orchestrator.contract.checkpoints import KEPT_SUFFIX
from orchestrator.contract.layout import STATE_FOLDER
from orchestrator.contract.resume import candidate_of
from orchestrator.node.checkpoints.filenames import is_sidecar
from orchestrator.node.checkpoints.integrity import is_complete
from orchestrator.node.checkpoints.state import copy_atomically

_VERSION_1_BACKUPS = f"{STATE_FOLDER}/whole"


def restore_version_1_backups(folder: Path, pattern: str | None) -> list[str]:
    """Roll back each checkpoint that has a truncated file, and return the files that were replaced."""
    copies = (folder / _VERSION_1_BACKUPS).rglob(f"*{KEPT_SUFFIX}")
    kept = {str(path.relative_to(folder / _VERSION_1_BACKUPS)).removesuffix(KEPT_SUFFIX): path for path in copies}
    kept = {name: path for name, path in kept.items() if (folder / name).is_file()}

    def checkpoint(name: str) -> str:
        return (candidate_of(name, pattern) or name) if pattern else os.path.dirname(name)

    truncated = [name for name in kept if _is_truncated(folder / name, kept[name])]
    checkpoints = {checkpoint(name) for name in truncated if not is_sidecar(name)}
    names = [name for name in kept if name in truncated or checkpoint(name) in checkpoints]
    for name in names:
        copy_atomically(kept[name], folder / name)
    return names


def remove_version_1_backups(folder: Path) -> None:
    shutil.rmtree(folder / _VERSION_1_BACKUPS, ignore_errors=True)


def _is_truncated(path: Path, kept: Path) -> bool:
    """Judge by the file's format, and else by whether it is much shorter than its backup."""
    complete, size, before = is_complete(path), path.stat().st_size, kept.stat().st_size
    return complete is False or (complete is None and size < 0.9 * before and (not size or before >= 4096))
