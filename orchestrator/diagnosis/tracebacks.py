"""Finds the user's own line, and the error, in a stack or in the last lines that a process printed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"]{1,500})", line ([0-9]{1,9}),? in (\S+)')
_EXCEPTION = re.compile(r"(?:\[rank[0-9]+\]: )?([A-Za-z_][\w.]{0,200}(?:Error|Exception|Interrupt|Exit)\b.*)")
_INDENTED = re.compile(r"(?:\[rank[0-9]+\]: )?  ")
_LIBRARY_FOLDER = re.compile(r"/(?:site|dist)-packages/|/lib(?:64)?/python3\.[0-9]+(?!/(?:site|dist)-packages)/")
_LIBRARY = re.compile(rf"^<|{_LIBRARY_FOLDER.pattern}|/orchestrator-[^/]*/attempt-[^/]*/")


class Frame(NamedTuple):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str

    def place(self, folder: str) -> str:
        """Return `train.py:88`, with the path relative to the job's folder or to that of the libraries."""
        return f"{_LIBRARY_FOLDER.split(self.file.removeprefix(folder + '/'))[-1]}:{self.line}"


def last_stack(lines: Sequence[str]) -> list[Frame]:
    """Return the frames of the last traceback or faulthandler dump, innermost first."""
    frames: list[Frame] = []
    innermost_first = False
    for line in lines:
        if "(most recent call " in line:
            frames, innermost_first = [], "call first" in line
        elif match := _FRAME.search(line):
            frames.append(Frame(match[1], int(match[2]), match[3]))
    return frames if innermost_first else frames[::-1]


def final_output(lines: Sequence[str], most: int = 20) -> Sequence[str]:
    """Return the `most` last lines, or the last traceback if it ends within them. An earlier error was survived."""
    lines = [line for line in lines if line.strip()]
    start = next((index for index in reversed(range(len(lines))) if "(most recent call " in lines[index]), None)
    if start is not None:
        frames = (index for index in range(start + 1, len(lines)) if _FRAME.search(lines[index]))
        end = max(frames, default=start) + 1
        while end < len(lines) and _INDENTED.match(lines[end]):
            end += 1
        if len(lines) - end <= most:
            return lines[start:]
    return lines[-most:]


def is_library(frame: Frame) -> bool:
    return bool(_LIBRARY.search(frame.file))


def users_line(stack: Sequence[Frame], folder: str) -> str:
    """Return the place of the innermost frame that is not a library's, or else of the innermost."""
    own = [frame for frame in stack if not is_library(frame)]
    return (own or stack)[0].place(folder) if stack else ""


def last_error(lines: Sequence[str]) -> str:
    """Return the last line that states an exception, or else the last line that is not Hydra's closing hint."""
    for line in reversed(lines):
        if match := _EXCEPTION.match(line):
            return match[1]
    return next((line.strip() for line in reversed(lines) if line.strip() and "HYDRA_FULL_ERROR=1" not in line), "")
