"""Matches one line of output against the signatures."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from orchestrator.diagnosis.phrase_index import PhraseIndex, split_phrases
from orchestrator.diagnosis.signatures import SIGNATURES, SURVIVED, Weight

_NEAR = 200  # characters; further off, a word may belong to another message on the same line
_MOST_PHRASES = 8  # tried on one line
_LOG_LEVEL = re.compile(
    r"(?<!=)\b(?:(WARNING|Warning|warning(?=:)|INFO|DEBUG|W\d{3,4}|(?<=\[)W)|ERROR|CRITICAL|FATAL|NCCL WARN)\b"
)


class Match(NamedTuple):
    """The cause that a line points to, and how strongly."""

    cause: str
    weight: Weight
    start: int  # about where in the line


def match_line(line: str, *, ends_traceback: bool = False) -> Match | None:
    """Return the heaviest signature in a line. An error that the job survived is only a hint."""
    hint = None
    for (cause, weight), start in islice(_signatures().find(line), _MOST_PHRASES):
        if ends_traceback or not was_survived(line, start, weight):  # a logger may put INFO before any line
            return hint if hint and weight == Weight.HINT else Match(cause, weight, start)
        hint = hint or Match(cause, Weight.HINT, start)
    return hint


def was_survived(line: str, start: int, weight: Weight) -> bool:
    """Whether the error at `start` is only warned of, or retried. An exception's own advice to retry does not count."""
    text = " ".join(line.split())
    before = text[max(0, start - _NEAR) : start]
    levels = _LOG_LEVEL.findall(before)
    if weight >= Weight.EXCEPTION and levels and levels[-1]:  # launchers report real endings as warnings
        return True
    near = before + text[start : start + _NEAR]
    return any("error: " not in near[:position].lower() for _, position in _survived().find(near))


def mentions_recovery(line: str) -> bool:
    return any(_survived().find(line))


def all_signatures() -> Iterator[tuple[str, tuple[str, Weight]]]:
    """Yield each phrase with its cause and weight, heaviest first."""
    for weight, table in SIGNATURES.items():
        for cause, text in table.items():
            for phrase in split_phrases(text):
                yield phrase, (cause, weight)


@cache
def _signatures() -> PhraseIndex[tuple[str, Weight]]:
    return PhraseIndex(all_signatures())


@cache
def _survived() -> PhraseIndex[None]:
    return PhraseIndex((phrase, None) for phrase in split_phrases(SURVIVED))
