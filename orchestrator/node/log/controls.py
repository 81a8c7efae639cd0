"""Strips control sequences, except for the few that tell a progress bar from a line.

Each of those becomes a *mark*, one character: RETURN for a carriage return, UP for cursor-up, ERASE for erase-line.
"""

import re

from orchestrator.contract.loglines import CONTROLS

RETURN, UP, ERASE = "\r", "\x01", "\x02"  # the last two are free, as a program's own are stripped
MARKS = RETURN + UP + ERASE

_CONTROLS = re.compile(rf"(?![\r\n])(?:\x1b\[([0-9]{{0,2}})A|{CONTROLS.pattern})")
_INCOMPLETE = re.compile(
    r"(?:(?:\x1b\[|\x9b)[0-?]{0,64}[ -/]{0,8}|\x1b[\]PX^_][^\x07\x1b\r\n]{0,2048}\x1b?|\x1b[ -/]{0,8})\Z"
)


def mark_controls(text: str) -> str:
    """Reduce output to text, newlines and marks."""
    text = text.replace("\r\n", "\n")
    return text if text.replace("\n", "").isprintable() else _CONTROLS.sub(_mark, text)


def without_marks(text: str) -> str:
    return text.replace(RETURN, "").replace(UP, "").replace(ERASE, "")


def split_off_incomplete(text: str) -> tuple[str, str]:
    """Return the text before a control sequence whose end has not come yet, and that sequence."""
    match = _INCOMPLETE.search(text, text.rfind("\n") + 1)
    return (text[: match.start()], match[0]) if match else (text, "")


def _mark(control: re.Match[str]) -> str:
    if control[1] is not None:
        return UP * (int(control[1] or 1) or 1)
    return ERASE if control[0] == "\x1b[2K" else ""
