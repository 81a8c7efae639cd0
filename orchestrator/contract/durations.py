"""Parsing and formatting of durations such as `90s`, `5m`, `1h30m` and `2d`."""

import re

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([dhms]) ?"


def parse_duration(text: str) -> float:
    """Return a duration in seconds. A bare number raises ValueError, as it could mean seconds, minutes or hours."""
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", spelled):
        raise ValueError(f"{text!r} is not a duration; write a number and a unit, such as 90s, 5m, 1h30m or 2d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, spelled))
    if seconds <= 0:
        raise ValueError(f"{text!r} is no time at all; write a duration above zero, such as 90s")
    return seconds


def parse_timeout(text: str) -> float | None:
    """Return a duration in seconds, or None for `off`."""
    return None if text.strip().lower() == "off" else parse_duration(text)


def format_duration(seconds: float) -> str:
    """Format seconds in their two largest units, as in `1h30m`."""
    left = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
