"""The folder that stands in for a run's checkpoint prefix in S3."""

import shutil
import threading
from contextlib import suppress
from pathlib import Path


class FolderStore:
    """The `SyncTarget` that all nodes of a run on this machine upload to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()

    def put(self, name: str, contents: Path) -> None:
        """Move `contents` into the store. A file may take the name of what was a folder, and the other way round."""
        target = self._folder / name
        with self._lock:
            if target.is_dir():
                shutil.rmtree(target)
            if not target.parent.is_dir():
                for parent in Path(name).parents:
                    if (self._folder / parent).is_file():
                        (self._folder / parent).unlink()
                target.parent.mkdir(parents=True)
            contents.replace(target)

    def delete(self, name: str) -> None:
        with self._lock, suppress(OSError):
            (self._folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                (self._folder / parent).rmdir()
