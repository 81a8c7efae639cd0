"""Describes how the main code ended, as fields of the probe's last message. A clean end has none."""

import contextlib
import sys
from typing import Any

from .stacks import DEPTH, Stack, frames_from, is_ours

_noted_exit: dict[str, Any] = {}


def of_exception(error: BaseException) -> dict[str, Any]:
    return {"raised": _chain(error), "stack": raised_at(error)}


def of_exit(code: object, stack: Stack, handling: BaseException | None) -> dict[str, Any]:
    """Describe a sys.exit with an error. If the script was `handling` an exception, that is what it exits for."""
    return {
        "exit": code if isinstance(code, int) else 1,
        "message": "" if isinstance(code, int) else str(code),
        "handling": _chain(handling),
        "stack": (handling and raised_at(handling)) or stack,
    }


def note_exit(code: object) -> None:
    """Remember a sys.exit. The first counts, as a wrapper such as multiprocessing's repeats it and knows less."""
    if code is None or code == 0:
        _noted_exit.clear()
    elif not _noted_exit or sys.exc_info()[1]:
        _noted_exit.update(of_exit(code, frames_from(sys._getframe()), sys.exc_info()[1]))


def at_exit() -> dict[str, Any]:
    """Describe the ending as far as an atexit hook can tell it."""
    error = getattr(sys, "last_value", None)
    return of_exception(error) if error else _noted_exit


def raised_at(error: BaseException) -> Stack:
    frames = []
    entry = error.__traceback__
    while entry:
        if not is_ours(entry.tb_frame):
            frames.append([entry.tb_frame.f_code.co_filename, entry.tb_lineno or 0, entry.tb_frame.f_code.co_name])
        entry = entry.tb_next
    if isinstance(error, SyntaxError) and error.filename:
        frames.append([error.filename, error.lineno or 0, "<module>"])
    return frames[::-1][:DEPTH]


def _chain(error: BaseException | None) -> list[str]:
    """Return the text of an exception, and then of those that caused it."""
    chain: list[str] = []
    while error is not None and len(chain) < 4:
        chain.append(type(error).__name__)
        with contextlib.suppress(Exception):  # its __str__ is the user's
            chain[-1] = f"{chain[-1]}: {error}"[:100_000].removesuffix(": ")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain
