"""Reads a metric's value from a line, NaN included, although most patterns allow only digits."""

import math
import re

NAN = re.compile(r"\bnan\b", re.IGNORECASE)

_FOR_NAN = "0.0000"


def metric_value(pattern: re.Pattern[str], line: str) -> float | None:
    """Return the number in the pattern's first group that matched, or None if the line has none."""
    if NAN.search(line) and _captures_nan(pattern, line):
        return math.nan
    if not (match := pattern.search(line)):
        return None
    try:
        return float(match[_value_group(match)].rstrip("."))
    except ValueError:
        return None


def _captures_nan(pattern: re.Pattern[str], line: str) -> bool:
    """Put a number in the place of each `nan`, and return whether the pattern then takes one of them for its value."""
    growth = len(_FOR_NAN) - len("nan")
    places = [found.start() + number * growth for number, found in enumerate(NAN.finditer(line))]
    if not (match := pattern.search(NAN.sub(_FOR_NAN, line))):
        return False
    start, end = match.span(_value_group(match))
    return any(start <= place < end for place in places)


def _value_group(match: re.Match[str]) -> int:
    """Return the first group that took part in the match, as a pattern may have one in each branch."""
    return next((number for number, text in enumerate(match.groups(), 1) if text), 0)
