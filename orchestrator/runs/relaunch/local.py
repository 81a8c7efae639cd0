"""The detached process that decides about one run on this machine, as the supervisor function does on AWS.

python -m orchestrator.runs.relaunch.local RUN CLIENT_PID. The run is stopped when that client ends, unless the pid
is 0.
"""

import fcntl
import os
import sys
import time
import traceback

from orchestrator.backends import backend_named
from orchestrator.backends.machine.detached import start_detached
from orchestrator.backends.machine.folder import ABANDONED_GRACE_SECONDS, RunFolder
from orchestrator.runs.relaunch.decider import Decider
from orchestrator.runs.relaunch.manifest import End
from orchestrator.runs.relaunch.stored import NoManifestError, read_manifest

_TICK_SECONDS = 0.2
_LOG_SECONDS = 2
_PAUSE_AFTER_ERROR_SECONDS = 5


def start_decider(run: str, *, detach: bool) -> None:
    folder = RunFolder.named(run)
    with folder.decider_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        arguments = [run, str(0 if detach else os.getpid())]
        start_detached("orchestrator.runs.relaunch.local", arguments, folder.supervisor_log, lock.fileno())


def decide_until_ended(run: str, client: int) -> None:
    backend = backend_named(RunFolder.named(run).backend)
    control = backend.control(run)
    decider = Decider(backend, control, _LOG_SECONDS)
    while True:
        try:
            if client not in (0, os.getppid()):
                decider.stop()
                RunFolder.named(read_manifest(control).manifest.jobs[-1].name).order(
                    "stop", grace=ABANDONED_GRACE_SECONDS
                )
                client = 0
            if isinstance(decider.step(), End):
                return
        except NoManifestError:  # the run's folder was deleted
            return
        except OSError:  # a full disk, which may pass
            traceback.print_exc()
            time.sleep(_PAUSE_AFTER_ERROR_SECONDS)
        time.sleep(_TICK_SECONDS)


if __name__ == "__main__":
    decide_until_ended(sys.argv[1], int(sys.argv[2]))
