"""The callback through which slow work, such as an upload, reports its progress."""

from collections.abc import Callable

# Called with a label, the bytes done, and the bytes in all (None for a message that has no bar).
Progress = Callable[[str, int, int | None], None]


def no_progress(label: str, done: int, total: int | None) -> None:
    """Ignore a progress report."""
