"""The marker files that SageMaker's sync writes beside a checkpoint's files.

`rmtree` fails if a name comes or goes after it has listed a folder, so markers wait while a folder is being emptied.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.contract.layout import UPLOADED_SUFFIX, UPLOADING_SUFFIX

_EMPTYING_SECONDS = 0.5


class MarkerWriter:
    """Writes and removes one node's markers. `begin` and `finish` return False if they must be called again later."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._modified: dict[str, int] = {}
        self._emptying: dict[str, float] = {}  # by top folder, until when

    def observe(self, modified: dict[str, int], gone: Iterable[str], new: Iterable[str], now: float) -> None:
        """Take in a new scan: each folder's modification time, and the files that went and came."""
        self._modified = modified
        self._emptying |= {_top(name): now + _EMPTYING_SECONDS for name in gone}
        in_use = set(map(_top, new))
        self._emptying = {top: until for top, until in self._emptying.items() if now < until and top not in in_use}

    def begin(self, name: str) -> bool:
        """Mark a file as uploading. A folder that we may not write to is uploaded without markers."""
        try:
            return self._change(name, lambda path: _touch(path + UPLOADING_SUFFIX))
        except OSError:
            return True

    def finish(self, name: str) -> bool:
        def mark(path: str) -> None:
            with suppress(FileNotFoundError):
                os.replace(path + UPLOADING_SUFFIX, path + UPLOADED_SUFFIX)
            if os.path.exists(path):
                _touch(path + UPLOADED_SUFFIX)

        with suppress(OSError):
            return self._change(name, mark)
        return False

    def remove(self, marker: str) -> None:
        with suppress(OSError):
            self._change(marker, os.unlink)

    def _change(self, name: str, change: Callable[[str], None]) -> bool:
        folder = name.rpartition("/")[0]
        path, parent = f"{self._root}/{name}", f"{self._root}/{folder}"
        if folder and (_top(name) in self._emptying or os.stat(parent).st_mtime_ns != self._modified.get(folder)):
            return False
        change(path)
        self._modified[folder] = os.stat(parent).st_mtime_ns
        return True


def _top(name: str) -> str:
    return name.partition("/")[0]


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666))
