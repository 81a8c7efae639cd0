"""The agent's clock, and waiting by it."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_STEP = 2.0


class Clock:
    """Counts the seconds during which this agent ran, so that after a freeze it blames no other node for the silence.

    It must be read at least once a second, as a long gap between two readings is taken for a freeze.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._read_at = self._loop.time()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, self._loop.time()
        self._seconds += min(self._read_at - before, _LONGEST_STEP)
        return self._seconds


class Wakeup:
    """Wakes one waiter, even if it was set before the wait began."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        """Wait until it is set, or for at most `seconds`."""
        timer = asyncio.get_running_loop().call_later(seconds, self._event.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
        self._event.clear()


async def cancel(task: "asyncio.Future[Any] | None") -> None:
    """Cancel a task and wait for it to end. Any other exception that it ended with is raised."""
    if task:
        task.cancel()
        await asyncio.wait([task])
        with contextlib.suppress(asyncio.CancelledError):
            task.result()


async def wait_for(awaitable: Awaitable[T], seconds: float) -> T:
    """Do what asyncio.wait_for does, which before Python 3.12 loses a cancellation that comes with the result."""
    task = asyncio.ensure_future(awaitable)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        if task.cancel():
            await asyncio.wait([task])  # the caller may close the socket that it reads
        if not task.cancelled():
            task.exception()  # or asyncio would log one that a cancelled caller never sees
    if task.cancelled():
        raise asyncio.TimeoutError
    return task.result()
