"""Copies what the nodes write for TensorBoard into the run's folder, as SageMaker does to S3 while a job runs."""

import shutil
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.machine.files import copy_atomically, files_below


def sync_tensorboard(source: Path, target: Path) -> None:
    """Copy what is new. An event file only grows, so only its new end is read. Nothing is ever deleted."""
    for name, path in files_below(source):
        copy = target / name
        with suppress(OSError):  # the script may move it meanwhile
            if path.is_symlink():
                continue
            if "tfevents" in path.name and copy.exists():
                with path.open("rb") as new, copy.open("ab") as old:
                    new.seek(old.tell())
                    shutil.copyfileobj(new, old)
            elif not copy.exists() or path.stat().st_mtime >= copy.stat().st_mtime:
                copy_atomically(path, copy)
