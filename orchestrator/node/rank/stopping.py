"""Sends SIGTERM to the processes of a worker that should save, and keeps those above them from interrupting the save.

A launcher answers one rank's exit by signalling the others' process groups, and kills them 30 s later. A shell runs its
next command, or its clean-up. So they are held until the ranks have exited, and get their SIGTERM only then.
"""

import signal
from pathlib import Path

from orchestrator.node.rank.monitor import ProcessMonitor
from orchestrator.node.rank.worker import Worker
from orchestrator.node.system.processes import ancestors, disposition, is_shell, send_signal


class GracefulStop:
    """The stop of one worker, which begins when this is created.

    Each rank's own process gets the signal, but not its DataLoader workers, which must live while it saves.
    """

    def __init__(self, worker: Worker, folder: Path) -> None:
        assert worker.command
        self._worker, self._command, self._folder = worker, worker.command, folder
        self._signalled: list[ProcessMonitor] = []
        send_signal(worker.parent_pid, signal.SIGCONT)  # a stopped parent could not report the exit
        pythons = [process for process in worker.processes.values() if process.probe]
        trainers = worker.living_ranks() or [process for process in pythons if not self._pythons_above(process)]
        self._known = set(trainers)
        self._relays_output = not all(process.relay for process in trainers)
        targets = list(dict.fromkeys(map(self._signal_target, trainers))) or [self._command]
        above = {pid for process in targets for pid in self._above(process)} | {self._command.pid}
        self._above_targets = sorted(above - {process.pid for process in targets})
        # A trainer that ignores the signal may be waiting for its shell's trap to tell it.
        if any(disposition(process.pid, signal.SIGTERM) == "ignored" for process in targets):
            self._release()
        for pid in self._above_targets:
            # Python is held by its probe, where it reaps a child. SIGSTOP would also stop the ranks' store in it.
            self._hold_file(pid).touch()
            if is_shell(pid):
                send_signal(pid, signal.SIGSTOP)
        self._signal(targets)
        self.advance()

    @property
    def is_over(self) -> bool:
        return not self._above_targets and not any(map(self._worker.is_alive, [self._command, *self._signalled]))

    def advance(self) -> None:
        """Signal any new ranks, and release the held processes once none is left. Call it after each start or exit."""
        self._signal([rank for rank in self._worker.living_ranks() if rank.is_launched and rank not in self._known])
        if not any(map(self._worker.is_alive, self._signalled)):
            self._release()

    def _release(self) -> None:
        """Signal the processes that were held above the ranks, and let them run again."""
        held, self._above_targets = self._above_targets, []
        for pid in held:
            process = self._worker.processes.get(pid)
            if process is self._command and not self._worker.is_alive(self._command):
                continue
            # Left to go on, a launcher would print a long traceback that blames a rank for our signal.
            is_needless = process and process.launcher and not self._relays_output and self._signalled
            send_signal(pid, signal.SIGKILL if is_needless else signal.SIGTERM)
            self._signalled += [process] if process else []
        for pid in held:
            self._hold_file(pid).unlink(missing_ok=True)
            send_signal(pid, signal.SIGCONT)

    def _signal_target(self, trainer: ProcessMonitor) -> ProcessMonitor:
        """Return the trainer or, if it has no SIGTERM handler, a Python above it that has one and may tell it."""
        candidates = [trainer, *self._pythons_above(trainer)]
        return next(
            (process for process in candidates if disposition(process.pid, signal.SIGTERM) == "caught"), trainer
        )

    def _above(self, process: ProcessMonitor) -> list[int]:
        """Return a process's ancestors up to the command's own process, nearest first."""
        chain = ancestors(process.pid)
        return chain[: chain.index(self._command.pid) + 1] if self._command.pid in chain else []

    def _pythons_above(self, process: ProcessMonitor) -> list[ProcessMonitor]:
        found = filter(None, map(self._worker.processes.get, self._above(process)))
        return [ancestor for ancestor in found if ancestor.probe and not ancestor.launcher]

    def _signal(self, processes: list[ProcessMonitor]) -> None:
        for process in processes:
            if process not in self._signalled and self._worker.is_alive(process):
                self._signalled.append(process)
                if not process.state.finished:
                    send_signal(process.pid, signal.SIGTERM)

    def _hold_file(self, pid: int) -> Path:
        return self._folder / f"hold-{pid}"
