"""Runs that are told, not run: a description and a log on a clock that the test sets."""

import json
import math
import random
from dataclasses import replace

from orchestrator.backends.base import Description, LogLine, Phase
from orchestrator.contract.events import Event
from orchestrator.contract.verdict import Verdict
from orchestrator.runs.run import Run

START = 1_700_000_000


class Story:
    """Times are seconds since the run was created. It is also the run's backend."""

    def __init__(self, nodes=2, price=None, metrics=None, spot=False):
        definitions = [{"Name": name, "Regex": regex} for name, regex in (metrics or {}).items()]
        request = {"AlgorithmSpecification": {"MetricDefinitions": definitions}, "EnableManagedSpotTraining": spot}
        self.description = Description(
            "parts-7", "running", START, nodes=nodes, instance="ml.g5.12xlarge", request=request
        )
        self.nodes = [f"algo-{number + 1}" for number in range(nodes)]
        self.price, self.attempt, self.lines = price, 0, []
        self.run = Run("parts-7", "sagemaker", self)

    def read_staged(self, request, channel, file):
        return json.dumps({"job": {"train": ["train.py"], "hyperparameters": request.get("HyperParameters", {})}})

    def platform(self, **starts):
        self.description.phases.extend(Phase(name, START + at) for name, at in starts.items())

    def event(self, at, kind, nodes=None, /, **data):
        for node in nodes or self.nodes:
            line = Event(kind, "parts-7", node, self.attempt, len(self.lines), START + at, data).to_line()
            self.print(at, line, node)

    def leader(self, at, kind, /, **data):
        self.event(at, kind, self.nodes[:1], **data)

    def phases(self, **starts):
        for name, at in starts.items():
            if name in ("started", "stepping"):
                self.event(at, name)
            else:
                self.event(at, "phase", phase=name)

    def print(self, at, text, node="algo-1"):
        self.lines.append(LogLine(node, START + at, text))

    def end(self, at, state, **facts):
        self.description = replace(self.description, state=state, ended=START + at, **facts)

    def describe(self, name):
        return self.description

    def logs(self, name, *, node=None, follow=False, containing=(), tail=None):
        return iter(sorted(self.lines, key=lambda line: line.time))

    def hourly_price(self, description):
        return self.price

    def checkpoints(self, name):
        return {"last.pt": START + 10**6}


def eventful(nodes, words="AssertionError: label 81 is out of range"):
    """Spot GPUs: a hang and a restart, an interruption, a straggler, and a failure whose evidence is `words`."""
    story = Story(nodes, 7.09 * nodes, {"loss": r"^\[rank 0\] .*?loss=(\S+)", "mAP50": r"mAP50=(\S+)"}, spot=True)
    slow, noise = story.nodes[nodes * 2 // 3], random.Random(1)
    story.platform(Starting=0, Downloading=200, Training=380)
    story.phases(started=470, waiting=470, requirements=490, prepare=540, training=640, stepping=680)
    summary = f"rank 5 on {slow} is stuck at data.py:88 while 7 ranks wait in all_reduce at train.py:140"
    stall = Verdict("rank-stalled", summary, [5], [slow], ["rank 5: data.py:88 in fetch"], "Add a timeout.").to_dict()
    story.leader(2415, "notice", verdict=stall, stalled_seconds=15, suspicious=True)
    story.leader(2700, "verdict", verdict=stall, stalled_seconds=300, restart=True, reason="it may be transient")
    story.phases(restarting=2701)
    story.attempt = 1
    story.leader(2720, "resumed", checkpoint="last.pt", at="train")
    story.phases(training=2725, stepping=2760)
    story.platform(Interrupted=4300, Starting=4320, Downloading=4700, Training=4860)
    story.attempt = 2
    story.phases(started=4940, requirements=4950, prepare=5000)
    story.leader(5090, "resumed", checkpoint="last.pt", at="train")
    story.phases(training=5100, stepping=5140)
    slowly = Verdict("straggler", f"rank 5 on {slow} keeps the others waiting for 18% of each step", [5], [slow])
    story.leader(6000, "warning", verdict=slowly.to_dict())
    crash = Verdict(
        "user-exception", f"rank 1 on algo-1: {words}", [1], ["algo-1"], [words], "Fix the error."
    ).to_dict()
    story.print(7000, f"[rank 1] {words}")
    story.leader(7001, "verdict", verdict=crash, restart=False, reason="it would happen again")
    story.event(7003, "ended", state="failed", verdict=crash)
    story.platform(Uploading=7020, Failed=7100)
    story.end(7100, "failed", training_seconds=6500, billable_seconds=2275)
    for at in (1200, 1700, 2200, 3300, 3800, 5700, 6300, 6800):
        story.attempt = (at > 2700) + (at > 4300)
        story.leader(at, "checkpoint", name="last.pt", bytes=10**8)
        story.print(at, f"[rank 0] mAP50={0.9 - math.exp(-at / 2500):.3f}")
    for at in (*range(480, 4300, 30), *range(4950, 7000, 30)):
        busy = 680 < at < 2400 or 2760 < at < 4300 or at > 5140
        if busy:
            story.print(at, f"[rank 0] loss={0.3 + 3 * math.exp(-at / 1500) + noise.gauss(0, 0.04):.4f}")
        for node in story.nodes:
            level = busy * noise.uniform(0.85, 1)
            gpu = level * (0.6 if node == slow else 0.95) if not 2400 < at < 2700 else float(node != slow)
            use = {"cpu": 2 + 28 * level, "memory_bytes": 2e10 + 6e10 * busy + at * 2e6, "gpu": gpu}
            story.event(at, "usage", [node], **use, network_bytes_per_second=9e8 * level, collectives=at * 3)
    return story
