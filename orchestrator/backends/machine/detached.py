"""Starts a module of this package as a process that outlives its caller, and tells whether one still runs."""

import fcntl
import os
import subprocess
import sys
import threading
from pathlib import Path

from orchestrator.backends.home import HOME_VARIABLE, home


def start_detached(module: str, arguments: list[str], log: Path, lock: int) -> None:
    """Start it in its own session, so that a signal to the caller's group cannot interrupt it. It inherits `lock`."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            # `-m` looks here first: it finds this very package, and none of the user's files shadows a module.
            cwd=Path(__file__).parents[3],
            env={**os.environ, HOME_VARIABLE: str(home())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock],
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()


def is_locked(path: Path) -> bool:
    """Return whether any process holds an exclusive lock on the file."""
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
