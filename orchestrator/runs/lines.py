"""Chooses and saves log lines, in memory that does not grow with the log."""

import heapq
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from orchestrator.backends.base import LogLine, Tail
from orchestrator.contract.events import EVENT_PREFIX
from orchestrator.contract.loglines import rank_of, split_tag

_BUFFER_CHARACTERS = 4_000_000

# None marks the moments at which a followed log has caught up.
Lines = Iterable[LogLine | None]


def choose(lines: Lines, rank: int | None, events: bool) -> Iterator[LogLine | None]:
    """Keep one rank's lines, or else all lines, with or without the events."""
    return (line for line in lines if line is None or _is_chosen(rank, events, line.text))


def tail_of(count: int, rank: int | None, events: bool) -> Tail:
    """Return what to ask of a backend for the last lines of those that `choose` gives."""
    # A job that has gone quiet still writes events, which are best skipped where the log is kept.
    return Tail(count, partial(_is_chosen, rank, events), "" if events else EVENT_PREFIX + "{")


def last(lines: Lines, count: int) -> Iterator[LogLine | None]:
    """Yield the newest lines of those written so far, then all that follow."""
    rest = iter(lines)
    backlog = enumerate(iter(lambda: next(rest, None), None))
    newest = heapq.nlargest(count + 1, ((line.time, index, line) for index, line in backlog))[:count]
    yield from (line for _, _, line in sorted(newest, key=lambda entry: entry[1]))
    yield None
    yield from rest


def save(lines: Lines, folder: Path) -> dict[str, int]:
    """Write NODE.log for each node, with one file open at a time, and return the number of lines by node."""
    folder.mkdir(parents=True, exist_ok=True)
    counts: dict[str, int] = {}
    waiting: dict[str, list[str]] = {}
    size = 0
    try:
        for line in lines:
            if line:
                waiting.setdefault(line.node, []).append(line.text)
                size += len(line.text) + 64
            if line is None or size > _BUFFER_CHARACTERS:
                _flush(waiting, counts, folder)
                size = 0
    finally:
        _flush(waiting, counts, folder)
    return counts


def _is_chosen(rank: int | None, events: bool, text: str) -> bool:
    if rank is not None:
        return rank_of(split_tag(text)[0]) == rank
    return events or not text.startswith(EVENT_PREFIX)


def _flush(waiting: dict[str, list[str]], counts: dict[str, int], folder: Path) -> None:
    while waiting:
        node, texts = waiting.popitem()
        path = folder / (re.sub(r"[^\w.-]", "_", node) + ".log")
        with path.open("a" if node in counts else "w", encoding="utf-8", errors="replace") as file:
            file.write("\n".join(texts) + "\n")
        counts[node] = counts.get(node, 0) + len(texts)
