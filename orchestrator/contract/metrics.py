"""Reads a metric's value from a line, NaN and infinity included, although most patterns allow only digits."""

import re

NAN = re.compile(r"\bnan\b", re.IGNORECASE)

_NOT_FINITE = re.compile(r"-?\b(?:nan|inf)\b", re.IGNORECASE)
_IN_ITS_PLACE = "0.0000"


def metric_value(pattern: re.Pattern[str], line: str) -> float | None:
    """Return the number in the pattern's first group that matched, or None if the line has none."""
    if _NOT_FINITE.search(line) and (word := _captured_word(pattern, line)):
        return float(word)
    if not (match := pattern.search(line)):
        return None
    try:
        return float(match[_value_group(match)].rstrip("."))
    except ValueError:
        return None


def _captured_word(pattern: re.Pattern[str], line: str) -> str | None:
    """Put a number in the place of each `nan` and `inf`, and return the one that the pattern takes for its value."""
    if not (match := pattern.search(_NOT_FINITE.sub(_IN_ITS_PLACE, line))):
        return None
    (start, end), growth = match.span(_value_group(match)), 0
    for word in _NOT_FINITE.finditer(line):
        if start <= word.start() + growth < end:
            return word[0]
        growth += len(_IN_ITS_PLACE) - len(word[0])
    return None


def _value_group(match: re.Match[str]) -> int:
    """Return the first group that took part in the match, as a pattern may have one in each branch."""
    return next((number for number, text in enumerate(match.groups(), 1) if text), 0)
