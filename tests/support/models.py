"""A node's real model folder without the agent around it. The test plays the script."""

import io
import os
import subprocess
import sys
import zipfile

from orchestrator.contract.events import Event
from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.config.topology import Topology
from orchestrator.node.log.console import Console
from orchestrator.node.model.folder import ModelFolder

_WRITER = """
import sys
with open(sys.argv[1], "w") as file:
    print("half", end="", file=file, flush=True)
    print(flush=True)
    sys.stdin.readline()
    file.write(" and the rest")
print(flush=True)
sys.stdin.readline()
"""


def weights(text):
    """In the container of `torch.save`."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(zipfile.ZipInfo("data.pkl"), text)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder):
    """Every file with its content. A link has none."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {str(path.relative_to(folder)): None if path.is_symlink() else path.read_bytes() for path in paths}


class Writer:
    """A process that has written half of a file, and holds it open."""

    def __init__(self, path):
        command = [sys.executable, "-S", "-c", _WRITER, path]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process.stdout.readline()

    def finish(self):
        os.write(self._process.stdin.fileno(), b"\n")
        self._process.stdout.readline()

    def kill(self):
        with self._process:
            self._process.kill()


class ModelNode:
    def __init__(self, root, host, descriptor, **plan):
        self.layout = layout = Layout(root)
        self.model, self.output, self.checkpoints, self.code = (
            layout.model,
            layout.output,
            layout.checkpoints,
            layout.code,
        )
        for folder in (self.model, self.output, self.checkpoints, self.code):
            folder.mkdir(parents=True)
        self._console = Console("run", descriptor)
        self._attempt, self._console.event_file = -1, root / "events"
        self._console.event_file.touch()
        self._writers = []
        topology = Topology(host, ["algo-1", "algo-2"], "eth0", {}, {})
        config = NodeConfig("run", layout, Plan(["train.py"], **plan), topology, {}, {}, self.code, None, root)
        self.folder = ModelFolder(config, self._console)

    def attempt(self, files=None):
        """Takes the attempt before for failed, and begins one that saves these files."""
        self.folder.stash()
        self._attempt += 1
        self.folder.begin_attempt(self._attempt)
        write(self.model, files or {})

    def begin_writing(self, name):
        self._writers.append(Writer(self.model / name))
        return self._writers[-1]

    def end(self, finished=True):
        """Returns the model's files."""
        self.listing = self.folder.collect(strict=finished)
        return read(self.model)

    @property
    def warnings(self):
        events = map(Event.from_line, self._console.event_file.read_text().splitlines())
        return ["[{cause}] {summary}".format(**event.data["verdict"]) for event in events]

    def close(self):
        self.folder.restore(finished=True)
        for writer in self._writers:
            writer.kill()
        self._console.flush()
