"""The detached process that decides about one run or sweep on this machine, as the supervisor function does on AWS.

python -m orchestrator.runs.relaunch.local CLIENT_PID RUN... The runs are stopped when that client ends, unless the pid
is 0.
"""

import fcntl
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.backends import backend_named
from orchestrator.backends.base import Backend
from orchestrator.backends.machine.detached import start_detached
from orchestrator.backends.machine.folder import ABANDONED_GRACE_SECONDS, RunFolder
from orchestrator.runs.relaunch.stored import NoManifestError, read_manifest
from orchestrator.runs.relaunch.sweeps import SweepDecider

_TICK_SECONDS = 0.2
_LOG_SECONDS = 2
_PAUSE_AFTER_ERROR_SECONDS = 5


def start_decider(name: str, runs: Sequence[str], *, detach: bool) -> None:
    """Start the decider of a run or a sweep. It holds the lock in the folder of that name."""
    folder = RunFolder.named(name)
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.decider_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        arguments = [str(0 if detach else os.getpid()), *runs]
        start_detached("orchestrator.runs.relaunch.local", arguments, folder.supervisor_log, lock.fileno())


def decide_until_ended(runs: Sequence[str], client: int) -> None:
    backend = backend_named(RunFolder.named(runs[0]).backend)
    deciders = SweepDecider(backend, runs, _LOG_SECONDS)
    while deciders.unended:
        try:
            if client not in (0, os.getppid()):
                _abandon(backend, deciders)
                client = 0
            deciders.step()
        except OSError:  # a full disk, which may pass
            traceback.print_exc()
            time.sleep(_PAUSE_AFTER_ERROR_SECONDS)
        time.sleep(_TICK_SECONDS * bool(deciders.unended))


def _abandon(backend: Backend, deciders: SweepDecider) -> None:
    for run, decider in reversed(deciders.unended.items()):
        with suppress(NoManifestError):  # the run's folder was deleted
            decider.stop()
            for job in read_manifest(backend.control(run)).manifest.jobs[-1:]:
                RunFolder.named(job.name).order("stop", grace=ABANDONED_GRACE_SECONDS)


if __name__ == "__main__":
    decide_until_ended(sys.argv[2:], int(sys.argv[1]))
