"""The folder that stands in for a run's checkpoint prefix, as the client reads and fills it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from orchestrator.backends.base import CheckpointStore
from orchestrator.backends.home import write_atomically
from orchestrator.backends.machine.store import FolderStore
from orchestrator.backends.machine.sync import checkpoint_files
from orchestrator.backends.machine.trees import copy_files
from orchestrator.contract.checkpoints import fingerprint


class FolderCheckpoints:
    """The `CheckpointStore` of a run on this machine."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.location = f"{folder}/"

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for key, path in checkpoint_files(self._folder).items():
            with suppress(FileNotFoundError):
                sizes[key] = path.stat().st_size
        return sizes

    def open(self, key: str, on_read: Callable[[int], None] = lambda done: None) -> IO[bytes]:
        return (self._folder / key).open("rb")

    def fingerprint(self, key: str, size: int) -> int:
        return fingerprint(self._folder / key)

    def copy(self, source: CheckpointStore, keys: Mapping[str, str], on_bytes: Callable[[int], None]) -> None:
        done = 0
        for key, source_key in keys.items():
            copy_files([(key, Path(source.location, source_key))], self._folder)
            done += (self._folder / key).stat().st_size
            on_bytes(done)

    def write(self, key: str, contents: bytes) -> None:
        (self._folder / key).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / key, contents)

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            FolderStore(self._folder).delete(key)
