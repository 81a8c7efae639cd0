"""Stops a run when its client is cancelled, as by a notebook's interrupt or by CI."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Cancelled(KeyboardInterrupt):
    """The client was cancelled, and its run has been told to stop."""


@contextmanager
def on_cancel(stop: Callable[[], None] | None) -> Iterator[None]:
    """Call `stop` if the block is cancelled, and raise Cancelled. With None, do nothing."""
    if stop is None:
        yield
        return
    # Only the main thread gets signals. One that is ignored, as under nohup, stays so.
    is_main = threading.current_thread() is threading.main_thread()
    before = {one: signal.getsignal(one) for one in _SIGNALS if is_main and signal.getsignal(one) != signal.SIG_IGN}

    def cancel(number: int, frame: object) -> None:
        for one in before:  # CI follows its SIGINT with SIGTERM, which must not cut the stop short
            signal.signal(one, signal.SIG_IGN)
        raise KeyboardInterrupt

    try:
        for one in before:
            signal.signal(one, cancel)
        yield
    except KeyboardInterrupt:
        stop()
        raise Cancelled from None
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)
