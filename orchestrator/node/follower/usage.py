"""Reports the node's use of CPU, memory, network and GPUs while the job runs."""

import asyncio
import os
import time
from collections.abc import Callable

from orchestrator.diagnosis.efficiency import idle_gpus
from orchestrator.diagnosis.evidence import RankState
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.log.console import Console
from orchestrator.node.system import hardware
from orchestrator.node.system.processes import ProcessManager, descendants, read_stat

_FIRST_PERIOD, _LAST_PERIOD = 2.0, 30.0
_JUDGE_GPUS_AFTER = 900.0


class UsageReporter:
    """Logs `usage` events, and warns once if the GPUs are mostly idle."""

    def __init__(self, config: NodeConfig, processes: ProcessManager, console: Console) -> None:
        self._config = config
        self._processes = processes
        self._console = console
        self._gpu: float | None = None
        self._gpu_readings: list[tuple[float, float]] = []
        self._warned = False
        self._before = time.monotonic(), 0.0, hardware.network_bytes(config.topology.interface) or 0

    async def report(self, ranks: Callable[[], list[RankState]]) -> None:
        """Report until cancelled, less often as the job gets older."""
        began = time.monotonic()
        while True:
            seconds = min(max(_FIRST_PERIOD, (time.monotonic() - began) / 20), _LAST_PERIOD)
            await asyncio.sleep(seconds)
            use = await hardware.gpu_use(self._processes, self._config.gpus) if self._config.gpus else None
            self._gpu = round(sum(use) / len(use), 2) if use else None
            await self.report_now(ranks())
            if self._gpu is not None and ranks() and not self._warned:
                self._gpu_readings.append((seconds, self._gpu))
                if sum(period for period, _ in self._gpu_readings) >= _JUDGE_GPUS_AFTER:
                    self.judge_gpus()

    async def report_now(self, ranks: list[RankState]) -> None:
        """Log one event, with the rates since the last one."""
        cpu, memory, network = await asyncio.to_thread(self._counters)
        (then, cpu_before, network_before), self._before = self._before, (time.monotonic(), cpu, network)
        seconds = max(time.monotonic() - then, 0.5)  # the kernel's ticks are too coarse for less
        self._console.event(
            "usage",
            cpu=round(max(cpu - cpu_before, 0) / seconds, 2),
            memory_bytes=memory,
            network_bytes_per_second=round(max(network - network_before, 0) / seconds),
            gpu=self._gpu,
            **({"collectives": max(state.completed for state in ranks)} if ranks else {}),
        )

    def judge_gpus(self) -> None:
        """Warn if the readings so far show idle GPUs."""
        if not self._warned and (warning := idle_gpus(self._config.topology.host, self._gpu_readings)):
            self._warned = True
            self._console.warn(warning)

    def _counters(self) -> tuple[float, int, int]:
        """Return the CPU seconds and resident bytes of the agent and its descendants, and the interface's bytes."""
        stats = [
            stat[1] for pid in (os.getpid(), *descendants(os.getpid())) if (stat := read_stat(f"/proc/{pid}/stat"))
        ]
        ticks = sum(int(count) for fields in stats for count in fields[11:15])
        pages = sum(int(fields[21]) for fields in stats)
        network = hardware.network_bytes(self._config.topology.interface) or 0
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), network
