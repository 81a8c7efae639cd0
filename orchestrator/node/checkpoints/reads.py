"""Tells whether the script has read any of the files that its attempt began with."""

from collections import Counter
from collections.abc import Collection, Iterable

from orchestrator.contract.layout import UPLOADING_SUFFIX
from orchestrator.node.checkpoints import inotify


class ReadTracker:
    """Counts the opens of these files. inotify does not say who opens one, so others' known opens are subtracted."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.last_at = 0.0  # when one of the files was last opened, or closed after reading
        self._unchanged = set(names)
        self._opens: Counter[str] = Counter()

    def expect_open(self, name: str) -> None:
        """Discount one open, which the agent or SageMaker's sync is about to make."""
        if name in self._unchanged:
            self._opens[name] -= 1

    def on_event(self, name: str, kind: int, now: float) -> None:
        """Count an inotify event. Once a file has been written, moved or deleted, its opens no longer count."""
        if kind & inotify.CREATE and name.endswith(UPLOADING_SUFFIX):
            self.expect_open(name.removesuffix(UPLOADING_SUFFIX))
        elif name in self._unchanged and kind & (inotify.OPEN | inotify.CLOSE_NOWRITE):
            self._opens[name] += bool(kind & inotify.OPEN)
            self.last_at = now
        elif name in self._unchanged:
            self._opens[name] -= bool(kind & inotify.CLOSE_WRITE)
            self._unchanged.remove(name)

    def any(self, open_for_writing: Collection[str]) -> bool:
        """Return whether any file was opened more often than the known opens and the writers explain."""
        return any(
            count > (name in open_for_writing and name in self._unchanged) for name, count in self._opens.items()
        )
