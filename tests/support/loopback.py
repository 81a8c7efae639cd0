"""Runs a job with real agents that talk over loopback, under any interpreter, and reads what they said."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.contract.events import Event
from orchestrator.contract.layout import PEERS_VARIABLE, ROOT_VARIABLE, Layout
from orchestrator.contract.plan import Plan
from orchestrator.contract.verdict import Verdict

REPOSITORY = Path(__file__).parents[2]

_START_TIMEOUT = 180
_JOINING = re.compile(r"joining at ([0-9.]+)")
_NO_AWS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass(frozen=True)
class Outcome:
    """What a job left."""

    logs: list[str]  # the leader's first
    exit_codes: list[int | None]  # None for a node that was still running at the time limit
    cpu_seconds: float  # of the nodes that ended by themselves
    seconds: float

    @property
    def completed(self):
        return set(self.exit_codes) == {0}

    @property
    def log(self):
        return "".join(f"===== algo-{number}\n{log}" for number, log in enumerate(self.logs, 1))

    @property
    def joined_at(self):
        """When the last rank began to join for the first time."""
        return max(float(stamp) for log in self.logs for stamp in _JOINING.findall(log)[:1])

    @property
    def verdict(self):
        """The first one, or None."""
        return next((Verdict.from_dict(event.data["verdict"]) for event in self.events("verdict")), None)

    @property
    def warnings(self):
        return {event.data["verdict"]["cause"] for event in self.events("warning")}

    def events(self, kind):
        events = (Event.from_line(line) for log in self.logs for line in log.splitlines())
        return [event for event in events if event and event.kind == kind]

    def describe(self):
        if self.completed:
            return "completed"
        if verdict := self.verdict:
            return f"{verdict.cause} {verdict.ranks}: {verdict.summary}"
        return "not ended" if None in self.exit_codes else f"exit codes {self.exit_codes}"

    def show(self):
        """Prints the logs less their usage events, for pytest to show when a test fails."""
        print(*(line[:600] for line in self.log.splitlines() if '"kind":"usage"' not in line), sep="\n")


def run_job(python, source, train, *, nodes, procs, time_limit, env=None, gpus=False, **plan):
    """Runs the words of `train` in a copy of the folder `source`, and with no restarts unless `plan` has some.

    The script prints `joining at TIME` once it has imported torch, and the job is killed `time_limit` seconds later.
    """
    text = Plan(train, **{"restarts": 0, "procs_per_node": procs, **plan}).to_json()
    hosts = [f"algo-{number + 1}" for number in range(nodes)]
    with _workplace(source, env) as (folder, variables), contextlib.ExitStack() as ports:
        peers = {host: f"127.0.0.1:{ports.enter_context(_reserved_port())}" for host in hosts}
        starts = []
        for number, host in enumerate(hosts):
            layout = Layout(folder / host)
            layout.config.mkdir(parents=True)
            resources = {"current_host": host, "hosts": hosts, "network_interface_name": "lo"}
            (layout.config / "resourceconfig.json").write_text(json.dumps(resources))
            layout.staged_plan.parent.mkdir(parents=True)
            layout.staged_plan.write_text(text)
            own = range(number * procs, (number + 1) * procs) if gpus else ()
            node = {
                ROOT_VARIABLE: str(layout.root),
                PEERS_VARIABLE: json.dumps(peers),
                "CUDA_VISIBLE_DEVICES": ",".join(map(str, own)),
            }
            starts.append(([python, "-m", "orchestrator.node", "train"], {**variables, **node}))
        return _run(folder, starts, time_limit)


def run_bare(python, source, train, *, ranks, time_limit, env=None):
    """Runs the same under torchrun alone, where no watch can interfere."""
    with _workplace(source, env) as (folder, variables), _reserved_port() as port:
        options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [python, "-m", "torch.distributed.run", *options, *train]
        return _run(folder, [(command, {**variables, "GLOO_SOCKET_IFNAME": "lo"})], time_limit)


@contextlib.contextmanager
def _workplace(source, env):
    """A folder with the code, and the variables of every process."""
    with tempfile.TemporaryDirectory(prefix="job-") as folder:
        shutil.copytree(source, Path(folder, "code"), ignore=shutil.ignore_patterns("__pycache__"))
        unwanted = ("AWS_", "PYTHONDONTWRITEBYTECODE", "CUDA_VISIBLE_DEVICES")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        own = {"TRAINING_JOB_NAME": "test", "PYTHONPATH": str(REPOSITORY), "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        yield Path(folder), {**inherited, **_NO_AWS, **own, **(env or {})}


@contextlib.contextmanager
def _reserved_port():
    """A bound socket keeps other jobs off the port, yet lets a server listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _run(folder, starts, time_limit):
    began, processes, cpu_seconds = time.monotonic(), [], 0
    logs = [folder / f"log-{number}" for number in range(len(starts))]
    try:
        for (command, env), path in zip(starts, logs, strict=True):
            with open(path, "wb") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(command, cwd=folder / "code", env=env, **streams))
        deadline, joined = began + _START_TIMEOUT, False
        while time.monotonic() < deadline and any(each.returncode is None for each in processes):
            time.sleep(0.2)
            cpu_seconds += sum(_reap(each) for each in processes if each.returncode is None)
            if not joined and (joined := all(_JOINING.search(log.read_text(errors="replace")) for log in logs)):
                deadline = time.monotonic() + time_limit
        exit_codes = [each.returncode for each in processes]
    finally:
        for process in processes:
            _kill(process)
    texts = [log.read_text(errors="replace") for log in logs]
    return Outcome(texts, exit_codes, cpu_seconds, time.monotonic() - began)


def _reap(process):
    """If it has ended, the CPU seconds that it and all below it took."""
    pid, status, usage = os.wait4(process.pid, os.WNOHANG)
    if not pid:
        return 0
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_utime + usage.ru_stime


def _kill(process):
    if process.poll() is None:
        top = psutil.Process(process.pid)
        for member in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
