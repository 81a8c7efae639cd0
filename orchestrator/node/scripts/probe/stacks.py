"""Finds where the main thread is, and whether it makes progress."""

import os
import sys
import time
import types
from typing import Any

from . import SITE_FOLDER

Stack = list[list[Any]]  # file, line and function, innermost first
DEPTH = 100


def is_ours(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(SITE_FOLDER + os.sep)


def frames_from(frame: types.FrameType | None) -> Stack:
    frames: Stack = []
    while frame and len(frames) < DEPTH:
        if not is_ours(frame):
            frames.append([frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name])
        frame = frame.f_back
    return frames


def describe_thread(ident: int) -> dict[str, Any]:
    """Return the main thread's stack or, once that only waits for other threads to end, the first of theirs."""
    frames = sys._current_frames()
    frame, threading = frames[ident], sys.modules.get("threading")
    outermost = frames_from(frame)[-1:]
    if threading and outermost and outermost[0][::2] == [threading.__file__, "_shutdown"]:
        for thread in threading.enumerate():
            if not thread.daemon and thread.ident != ident and thread.ident in frames:
                return {"stack": frames_from(frames[thread.ident]), "left_running": thread.name}
    return {"stack": frames_from(frame), "names": _names_on_line(frame)}


def _names_on_line(frame: types.FrameType) -> list[str]:
    """Return the names that the current line has looked up so far, which alone can name a native function."""
    code, line, now = frame.f_code, frame.f_lineno, frame.f_lasti
    if _last_names[0] != (code, now):
        import dis

        spans = [range(start, end) for start, end, span_line in code.co_lines() if span_line == line and start <= now]
        steps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname and step.offset <= now)
        _last_names[:] = (code, now), [step.argval for step in steps if any(step.offset in span for span in spans)]
    return list(_last_names[1])


_last_names: list[Any] = [None, []]


class StackProgress:
    """Tells a main thread that runs Python from one that is held in a single native call.

    Both can use a whole core at one line, as CUDA waits by spinning. So the interpreter is asked to raise a semaphore
    before the main thread's next instruction, which runs no Python code there and interrupts no system call.
    """

    def __init__(self) -> None:
        import ctypes

        self._libc, self._python = ctypes.CDLL(None), ctypes.PyDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.malloc(256))  # never freed: the call may come at shutdown
        self._works = self._libc.sem_init(self._semaphore, 0, 0) == 0  # macOS has no such semaphores
        self._asked_at: float | None = None
        self.count = 0  # of the times that it was found to have moved

    def held_for(self) -> float | None:
        """Return the seconds since the main thread ran an instruction, as far as calls of this show, or else None."""
        if not self._works:
            return None
        if self._libc.sem_trywait(self._semaphore) == 0:
            self._asked_at, self.count = None, self.count + 1
        if self._asked_at is None and self._python.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0:
            self._asked_at = time.monotonic()
        return 0.0 if self._asked_at is None else time.monotonic() - self._asked_at
