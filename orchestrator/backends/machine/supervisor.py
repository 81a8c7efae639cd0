"""The detached process that takes one run from start to end, as SageMaker would.

python -m orchestrator.backends.machine.supervisor FOLDER CLIENT_PID. The run is stopped when that client ends, unless
the pid is 0.
"""

import math
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from orchestrator.backends import backend_named
from orchestrator.backends.base import Phase, State
from orchestrator.backends.machine.backend import MachineBackend
from orchestrator.backends.machine.files import remove_tree
from orchestrator.backends.machine.folder import ABANDONED_GRACE_SECONDS, RunFolder
from orchestrator.backends.machine.job import LocalJob
from orchestrator.backends.machine.log import LogWriter
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import STOP_GRACE_SECONDS
from orchestrator.contract.loglines import AGENT, tag_line

_TICK_SECONDS = 0.1
_TENSORBOARD_SECONDS = 1
_FAILURE_GRACE_SECONDS = 30  # for the other nodes to end by themselves after one has failed


class _StoppedEarlyError(BaseException):
    """Interrupts the copying or installing that comes before the nodes start."""


class Supervisor:
    """Takes a run through SageMaker's phases, records them in its folder, and carries out the orders left there."""

    def __init__(self, folder: RunFolder, client: int) -> None:
        self._folder = folder
        self._client = client
        self._description = folder.read()
        self._log = LogWriter(folder)
        backend = backend_named(folder.backend)
        assert isinstance(backend, MachineBackend)
        self._nodes = backend.nodes(folder)
        self._job = LocalJob(folder, self._nodes)
        self._orders: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._setting_up = False
        self._stop_reason: str | None = None
        self._failed = False
        self._time_limit = math.inf
        self._kill_at = math.inf

    def run(self) -> None:
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, self._on_signal)
        threading.Thread(target=self._poll_orders, daemon=True).start()
        failure = None
        try:
            self._set_up()
            self._watch()
        except _StoppedEarlyError:
            pass
        except OrchestratorError as error:
            failure = str(error)
        except Exception as error:
            traceback.print_exc()
            failure = f"the run's supervisor failed ({error}); see {self._folder.supervisor_log}"
        self._finish(failure)

    def _set_up(self) -> None:
        try:
            self._setting_up = True
            if self._stop_reason:
                raise _StoppedEarlyError
            self._enter_phase("Downloading", "Copying inputs and checkpoints to each node")
            self._job.download()
            self._job.start(self._log)
        finally:
            self._setting_up = False
        self._enter_phase("Training", state="running")
        limit = self._folder.request.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", math.inf)
        self._time_limit = min(self._time_limit, time.monotonic() + limit)

    def _watch(self) -> None:
        terminate_at, terminated, sync_at = math.inf, False, 0.0
        while self._job.running() and (now := time.monotonic()) < self._kill_at:
            if self._job.has_failure() and not self._stop_reason:
                self._failed = True
                terminate_at = min(terminate_at, now + _FAILURE_GRACE_SECONDS)
                if not self._job.unfrozen():
                    return
            if now >= self._time_limit:
                self._stop("max_runtime", STOP_GRACE_SECONDS)
            if (self._stop_reason or now >= terminate_at) and not terminated:
                terminated = True
                self._kill_at = min(self._kill_at, now + STOP_GRACE_SECONDS)
                self._enter_phase("Stopping", "The time limit is reached" if self._stop_reason == "max_runtime" else "")
                self._job.terminate()
            while not self._orders.empty():
                self._handle_order(self._orders.get())
            if now >= sync_at:
                sync_at = now + _TENSORBOARD_SECONDS
                self._job.sync_tensorboard()
            self._log_warnings()
            time.sleep(_TICK_SECONDS)

    def _log_warnings(self) -> None:
        for warning in self._nodes.warnings():
            if warning not in self._description.warnings:
                self._description = replace(self._description, warnings=[*self._description.warnings, warning])
                self._log.write("algo-1", tag_line(AGENT, f"warning: {warning}"))

    def _handle_order(self, order: dict[str, Any]) -> None:
        match order:
            case {"action": "interrupt"}:
                self._enter_phase("Interrupted", "A simulated spot interruption wipes every disk")
                self._job.remove()
                self._job = LocalJob(self._folder, self._nodes)
                self._set_up()
            case {"action": "signal", "host": host, "signum": signum}:
                self._job.signal(host, signum, order.get("pid"))
            case {"action": "kill", "host": host}:
                self._job.kill(host)
            case {"action": "freeze", "host": host}:
                self._job.freeze(host)
            case {"action": "thaw", "host": host}:
                self._job.thaw(host)

    def _finish(self, failure: str | None) -> None:
        self._job.remove()
        if not failure and self._job.has_failure() and (self._failed or not self._stop_reason):
            failure = self._job.failure_reason()
        self._log_warnings()
        self._enter_phase("Uploading")
        try:
            warnings = self._job.upload()
            remove_tree(self._folder.scratch)
        except OSError as error:
            warnings = [f"the results could not be collected ({error}); each node's disk is in {self._folder.scratch}"]
            failure = failure or warnings[0]
        state: State = "failed" if failure else "completed" if self._job.has_completed() else "stopped"
        stop_reason = self._stop_reason if state == "stopped" else None
        self._enter_phase(
            "MaxRuntimeExceeded" if stop_reason == "max_runtime" else state.capitalize(),
            state=state,
            ended=time.time(),
            failure_reason=failure,
            stop_reason=stop_reason,
            warnings=[*self._description.warnings, *warnings],
        )

    def _enter_phase(self, phase: str, message: str = "", **changes: Any) -> None:
        phases = [*self._description.phases, Phase(phase, time.time(), message)]
        self._description = replace(self._description, phases=phases, **changes)
        with suppress(OSError):  # a full disk must not end the run
            self._folder.write(self._description)

    def _poll_orders(self) -> None:
        """Queue the folder's orders for the main thread, but handle a stop here, so that it interrupts the set-up."""
        while True:
            with suppress(FileNotFoundError):  # the run is over
                for order in self._folder.take_orders():
                    if order["action"] == "stop":
                        self._stop("user", order["grace"])
                    else:
                        self._orders.put(order)
            if self._client not in (0, os.getppid()):
                self._stop("user", ABANDONED_GRACE_SECONDS)
            if self._stop_reason and self._setting_up:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(_TICK_SECONDS)

    def _stop(self, reason: str, grace: float) -> None:
        self._stop_reason = self._stop_reason or reason
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _on_signal(self, signum: int, frame: object) -> None:
        self._stop("user", STOP_GRACE_SECONDS)
        if self._setting_up:
            self._setting_up = False
            raise _StoppedEarlyError


if __name__ == "__main__":
    Supervisor(RunFolder(Path(sys.argv[1])), int(sys.argv[2])).run()
