"""One run of the `train` command, and the ranks within it. torchrun starts one for each local rank.

Mostly the command is the rank. But it may be a shell script with a trainer among other programs, or start a launcher
with many ranks. So every Python process in it has a probe, and the ranks are those that join a process group.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from orchestrator.diagnosis.causes import CAUSES
from orchestrator.diagnosis.evidence import Position, RankState
from orchestrator.node.rank.activity import RelatedProcesses
from orchestrator.node.rank.monitor import ProcessMonitor
from orchestrator.node.system.processes import descendants, is_running

_SHELL_CODE_FOR_A_SIGNAL = 128
_RECENTLY_ENDED = 3.0


class Worker:
    """Tells which of a command's processes are ranks, and how each stands."""

    def __init__(self, rank: int, expects_launcher: bool, new_monitor: Callable[[int], ProcessMonitor]) -> None:
        self.rank = rank  # as our torchrun numbers it
        self.command: ProcessMonitor | None = None  # the command's own process, once it has started
        self.parent_pid = 0
        self.unwatched = ""  # why its hangs may go unseen
        self.processes: dict[int, ProcessMonitor] = {}  # the living, by pid, in the order that they started
        self.had_probe = False
        self._expects_launcher = expects_launcher
        self._new_monitor = new_monitor
        self._launcher = ""
        self._ranks: dict[int, ProcessMonitor] = {}  # by their own rank; ended ones stay until the next launch
        self._ended: dict[int, ProcessMonitor] = {}  # since those ranks began, oldest first
        self._largest_group = self._most_completed = 0
        self._first_failure: ProcessMonitor | None = None  # that a launcher has seen
        self._ended_by_launcher: set[int] = set()
        self._culprits: list[ProcessMonitor] = []

    def monitor(self, pid: int) -> ProcessMonitor:
        """Return the monitor of a process, which is created if the process is new."""
        if pid not in self.processes:
            self.processes[pid] = self._new_monitor(pid)
        return self.processes[pid]

    def note_process(self, process: ProcessMonitor) -> None:
        """Decide whether a process is a rank. Call it when its probe connects, and again when it joins a group."""
        self.had_probe = True
        if not self._expects_launcher:
            self._launcher = process.launcher or self._launcher or ("a launcher" if process.is_launched else "")
        if not process.has_joined and not process.is_launched:
            return
        if self._ranks and not any(map(self.is_alive, self._ranks.values())):  # the script's next launch
            self._ranks, self._ended, self._first_failure = {}, {}, None
        self._ranks = {number: other for number, other in self._ranks.items() if other is not process}
        present = self._ranks.get(process.rank_info.rank)
        # What a rank starts inherits its variables, which does not make it a rank.
        if not present or not self.is_alive(present) or (process.has_joined and not present.has_joined):
            self._ranks[process.rank_info.rank] = process

    def note_end(self, process: ProcessMonitor) -> None:
        """Record that a process has ended. The ranks and the last 20 others are kept, to explain a failure."""
        self._largest_group = max(self._largest_group, process.state.group_size or 0)
        self._most_completed = max(self._most_completed, process.state.completed)
        if process is not self.command and self.processes.get(process.pid) is process:
            del self.processes[process.pid]
            self._ended[process.pid] = process
            non_ranks = [pid for pid, other in self._ended.items() if other not in self._ranks.values()]
            for pid in non_ranks[:-20]:
                del self._ended[pid]

    async def note_reaped(self, pid: int, exit_code: int) -> bool:
        """Record an exit that the probe of a launcher has reported, and return whether it was a rank's."""
        process = next((rank for rank in self._ranks.values() if rank.pid == pid), None)
        if not process or not self.command or process is self.command:
            return False
        if exit_code and self._first_failure and not process.state.cause:  # a launcher ends the others at once
            self._ended_by_launcher.add(pid)
        elif exit_code:
            self._first_failure = self._first_failure or process
        await process.note_exit(exit_code, self.command.relay)
        return True

    async def find_culprits(self, exit_code: int) -> None:
        """Find the processes that made the command fail. Its exit code decides that it failed, and they tell where."""
        assert self.command
        known = self.processes.values()
        ending = [process for process in known if process.ending is not None or not is_running(process.pid)]
        ended = [process for process in (*self._ended.values(), *ending) if process is not self.command]
        ranks = [process for process in ended if process in self._ranks.values()]
        unexplained = [process for process in ranks if process.state.exit_code is None]  # a shell has reaped them
        # The script may have survived an old failure of a non-rank. A Python command reports its own ending.
        non_launchers = [process for process in ended if not process.launcher]
        recent = [process for process in non_launchers if process.probe or process.ended_for < _RECENTLY_ENDED]
        last = [] if self.command.ending else recent[-1:]
        suspects = [] if any(rank.state.cause for rank in ranks) else [*unexplained[-1:], *last]
        for process in dict.fromkeys(suspects):
            by_signal = process.ending is None and exit_code > _SHELL_CODE_FOR_A_SIGNAL
            if by_signal or (process.ending is None and process in ranks) or "exit" in (process.ending or {}):
                code = _SHELL_CODE_FOR_A_SIGNAL - exit_code if by_signal else (process.ending or {}).get("exit")
                await process.explain(code or exit_code, self.command.relay)
        failed_ranks = [rank for rank in ranks if rank.state.cause]
        failed = failed_ranks or [process for process in last if process.state.cause]
        self._culprits = [process for process in failed if process.pid not in self._ended_by_launcher]

    def overlooked_failure(self) -> RankState | None:
        """Return the first rank of the last launch that failed, for a command that has exited 0 all the same."""
        failed = (rank for rank in self._ranks.values() if rank is not self.command and rank.state.cause)
        own = [
            rank
            for rank in failed
            if rank.pid not in self._ended_by_launcher and not CAUSES[rank.state.cause].secondary
        ]
        return replace(own[0].state, rank=self.number_of(own[0])) if own else None

    def is_alive(self, process: ProcessMonitor) -> bool:
        return self.processes.get(process.pid) is process and process.state.exit_code is None

    def living_ranks(self) -> list[ProcessMonitor]:
        return [process for process in self._ranks.values() if self.is_alive(process)]

    def watched(self) -> list[ProcessMonitor]:
        """Return the ranks or, while there is none, the process that is likeliest to become one."""
        if not self.command:
            return []
        ranks = list(self._ranks.values())
        last_end = max((process.ended_at for process in ranks), default=float("-inf"))
        later = [process for process in self.processes.values() if process.probe and process.started_at > last_end]
        if self.living_ranks() or (ranks and not later):
            return ranks
        parents = {process.pid for process in later if process.has_torch and not process.launcher}
        outermost = [process for process in later if not parents.intersection(process.ancestors)]
        return [max(outermost, key=lambda process: (process.has_torch, not process.launcher), default=self.command)]

    def related_processes(
        self, process: ProcessMonitor, tree: Mapping[int, list[int]], orphans: Collection[int], store_port: int
    ) -> RelatedProcesses:
        """Return the processes whose activity counts for a watched one. `tree` has each process's children."""
        assert self.command
        ranks = [rank.pid for rank in self.living_ranks()]
        ports = {store_port, process.rank_info.store_port}
        # A launcher polls its ranks and its store whether or not they get anywhere.
        launchers = {other.pid for other in self.processes.values() if other.launcher}
        launched = [other for other in self.processes.values() if other.is_launched]
        parents_of_ranks = {other.ancestors[0] for other in launched if other.pid in ranks}
        launchers |= parents_of_ranks - {other.pid for other in launched}
        others = (
            [self.command.pid, *descendants(self.command.pid, ranks, tree)] if self.command.pid not in ranks else []
        )
        if process in self._ranks.values():
            others = [pid for pid in others if pid not in launchers]
        if process.pid in ranks:
            below = descendants(process.pid, ranks, tree)
            orphans = set(orphans).difference(ranks, *(descendants(pid, tree=tree) for pid in ranks))
            return RelatedProcesses(process.pid, process.probe_thread, below, [*others, *orphans], ports)
        main = process if self.is_alive(process) else self.command
        return RelatedProcesses(main.pid, main.probe_thread, [pid for pid in others if pid != main.pid], orphans, ports)

    def number_of(self, process: ProcessMonitor) -> int:
        """Return a process's rank in the job. A world that lies within this worker follows those of earlier workers."""
        if process not in self._ranks.values() or (len(self._ranks) == 1 and not process.is_launched):
            return self.rank
        return self._offset(process) + process.rank_info.rank

    def states(self) -> list[RankState]:
        """Return the state of each watched process, as the leader is to see it."""
        if not self.command:
            return []
        command, watched = self._state_of_command(), self.watched()
        if self._culprits and self._culprits[0] not in watched:
            watched = [self._culprits[0], *watched[1:]]
        states = [
            command if process is self.command else self._state_of_descendant(command, process) for process in watched
        ]
        if command.cause and not any(state.cause and state.gone for state in states):
            states[0] = replace(command, positions=None)
        for process, state in zip(watched, states, strict=True):
            state.rank, state.launcher = self.number_of(process), self._launcher
            state.unwatched = self.unwatched or state.unwatched
            state.group_size = max(self._largest_group, state.group_size or 0) or state.group_size
            if not process.has_joined:  # as in an export after training
                state.completed = self._most_completed
            if state.positions and (offset := self._offset(process)):
                state.positions = [_shifted(position, offset) for position in state.positions]
        return states

    def _state_of_command(self) -> RankState:
        """Return the command's state, without an exception that only an atexit hook saw and no exit code confirms."""
        assert self.command
        state = self.command.state
        if state.exit_code is None and not (self.command.ending or {}).get("final"):
            state.cause = state.error = ""
        return state

    def _state_of_descendant(self, command: RankState, process: ProcessMonitor) -> RankState:
        """Return the state of a process below the command. Its end is not the worker's, as the script may go on."""
        state = process.state
        if command.finished:  # only the command's own ending counts
            return replace(state, finished=True, exit_code=command.exit_code, cause="", error="")
        if process in self._culprits:
            return replace(state, finished=False)
        if process.pid in self._ended_by_launcher:
            state.cause, state.error = "peer-lost", "was ended by its launcher"
        if self.is_alive(process) and not (state.cause and process in self._ranks.values()):
            return replace(state, cause="", error="")
        state.finished, state.exit_code, state.left = False, None, True
        if self.living_ranks() and not self.is_alive(process):  # whose readings cover all that the command does
            state.idle_for = round(process.ended_for, 1)
        return state

    def _offset(self, process: ProcessMonitor) -> int:
        """Return what to add to a process's own rank number, which is 0 unless its world lies within this worker."""
        size = process.rank_info.world_size
        here = max(len(self._ranks), process.rank_info.local_size if process.is_launched else 0)
        return self.rank * size if size <= here else 0


def _shifted(position: Position, offset: int) -> Position:
    members = [[start + offset, stop + offset, step] for start, stop, step in position.members]
    return replace(position, members=members, sender=None if position.sender is None else position.sender + offset)
