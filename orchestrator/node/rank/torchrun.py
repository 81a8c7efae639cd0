"""The agent's handle on a torchrun that waits for its orders."""

import contextlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

from orchestrator.node.config.node import Setting
from orchestrator.node.log.console import Console
from orchestrator.node.log.relay import OutputRelay
from orchestrator.node.system.processes import Children


def place_script(name: str, folder: Path) -> Path:
    """Copies one of the standalone files of `node/scripts`, which may be inside a zipapp."""
    path = folder / name
    path.write_bytes(pkgutil.get_data("orchestrator.node.scripts", name) or b"")
    return path


class Torchrun:
    def __init__(self, setting: Setting, children: Children, console: Console, spare: bool) -> None:
        self._setting = setting
        script = setting.scratch / "launcher.py"
        if not script.exists():
            place_script(script.name, setting.scratch)
        environment = setting.environment(console.attempt, port=0)
        command = [sys.executable, str(script), *(["--spare"] if spare else [])]
        self.child = children.start(command, environment, setting.scratch, stdin=subprocess.PIPE)
        self.relay = OutputRelay(console, "torchrun", [self.child.output])

    def start_ranks(self, command: list[str], environment: dict[str, str], port: int, count: int) -> None:
        setting, topology = self._setting, self._setting.topology
        arguments = [
            f"--nnodes={len(topology.hosts)}",
            f"--node-rank={topology.node_rank}",
            f"--nproc-per-node={count}",
            "--rdzv-backend=static",
            f"--rdzv-id={setting.run}",
            f"--master-addr={setting.master}",
            f"--master-port={port}",
            "--max-restarts=0",
            "--monitor-interval=5",
            f"--log-dir={setting.scratch / 'torchrun'}",
            "--no-python",
            *command,
        ]
        store = None if topology.is_leader else [setting.master, port]
        orders = {"arguments": arguments, "environment": environment, "store": store, "folder": str(setting.folder)}
        if stdin := self.child.process.stdin:
            with contextlib.suppress(BrokenPipeError):  # it has failed, and its exit will say why
                stdin.write(json.dumps(orders).encode() + b"\n")
                stdin.flush()

    def close(self) -> None:
        if stdin := self.child.process.stdin:
            with contextlib.suppress(BrokenPipeError):
                stdin.close()
