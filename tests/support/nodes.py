"""Runs real agents on test hosts, and reads what they leave."""

import contextlib
import json
import os
import signal
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

from orchestrator.contract.events import Event
from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.contract.verdict import Verdict
from tests.support.hosts import Network, wait_for

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = REPOSITORY / "tests/node/scripts"
AGENT = [sys.executable, "-m", "orchestrator.node"]

_TORCH = tuple(int(part) for part in version("torch").split(".")[:2])
needs_record = pytest.mark.skipif(_TORCH < (2, 9), reason="this torch may keep no record of Gloo's collectives")


class NodeJob:
    def __init__(self, network):
        self.network = network
        self.hosts = list(network.hosts)
        self.leader = self.hosts[0]
        self.code = network.folder / "code"
        self.code.mkdir()

    def script(self, text, name="train.py"):
        (self.code / name).write_text(textwrap.dedent(text))
        return name

    def start(self, *train, env=None, hosts=None, stdout=None, **plan):
        """With a staged plan. The default of no restarts keeps faults simple."""
        text = Plan([str(word) for word in train], **{"restarts": 0, **plan}).to_json()
        for host in hosts or self.hosts:
            staged = Layout(host.root).staged_plan
            staged.parent.mkdir(exist_ok=True)
            staged.write_text(text)
        return self.start_agents("train", env=env, hosts=hosts, stdout=stdout)

    def start_agents(self, *arguments, env=None, hosts=None, stdout=None):
        variables = {"TRAINING_JOB_NAME": "test", "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1", **(env or {})}
        for host in hosts or self.hosts:
            host.start([*AGENT, *arguments], cwd=self.code, env={"TMPDIR": "/dev/shm", **variables}, stdout=stdout)
        return self

    def wait(self, hosts=None):
        codes = [host.process.wait(240) for host in hosts or self.hosts]
        for host in hosts or self.hosts:
            assert host.processes() == [], f"left running on {host.name}"
        return codes

    def completes(self):
        assert self.wait() == [0] * len(self.hosts)
        assert not any((host.root / "output/failure").exists() for host in self.hosts)
        # The agent lets a job complete in spite of its own bugs, and only warns of them.
        assert not any("a fault of orchestrator itself" in host.log for host in self.hosts)
        return self

    def fails(self, hosts=None):
        """The verdict, which all nodes must have written alike."""
        hosts = hosts or self.hosts
        assert self.wait(hosts) == [1] * len(hosts)
        (text,) = {(host.root / "output/failure").read_text() for host in hosts}
        assert len(text) < 900
        verdict = Verdict.from_dict(self.events("ended", hosts[0])[-1].data["verdict"])
        assert text.startswith(f"[{verdict.cause}] {verdict.summary[:100]}")
        return verdict

    def stop(self, hosts=None, number=signal.SIGTERM):
        for host in hosts or self.hosts:
            with contextlib.suppress(ProcessLookupError):
                os.kill(host.pid, number)

    def events(self, kind, host=None):
        events = map(Event.from_line, (host or self.leader).log.splitlines())
        return [event for event in events if event and event.kind == kind]

    def causes(self, kind):
        return [event.data["verdict"]["cause"] for event in self.events(kind)]

    def wait_for_text(self, text, host=None):
        wait_for(lambda: text in (host or self.leader).log, 240)

    def results(self):
        """What each rank printed after RESULT, as JSON."""
        lines = [line for host in self.hosts for line in host.log.splitlines() if "] RESULT " in line]
        return [json.loads(line.partition("] RESULT ")[2]) for line in lines]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@contextlib.contextmanager
def node_job(folder, nodes):
    with Network(folder, nodes) as network:
        try:
            yield NodeJob(network)
        finally:
            for host in network.hosts:  # pytest shows this when a test fails
                lines = [line for line in host.log.splitlines() if '"kind":"usage"' not in line]
                print(f"===== {host.name}", *(line[:600] for line in lines[-70:]), sep="\n")
