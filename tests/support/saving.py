"""The leader's real checkpoint code on virtual time, under simulated ranks that save, and are killed at any point."""

import asyncio
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.silence import Contact
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.config.topology import Topology
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.checkpoints.manager import CheckpointManager
from orchestrator.node.leader.checkpoints.resume_policy import ResumePolicy
from tests.node.scripts.styles import Style, Unloadable
from tests.support.disks import File, Node, now
from tests.support.simulation import VirtualLoop


class Ranks:
    """Simulated ranks, one on each node, which train and save in the given style."""

    def __init__(self, style, nodes, chance):
        self.finished_step = 0  # whose save is over on every rank
        self.states = []
        self._style, self._nodes, self._chance = style, list(nodes.values()), chance
        self._completed, self._waiting, self._barriers = 0, set(), {}

    async def run(self, first):
        self.finished_step = first
        tasks = [asyncio.create_task(self._rank(rank, first)) for rank in range(self._style.world)]
        try:
            await asyncio.gather(self._report(), *tasks)
        finally:
            self.states = []

    async def _report(self):
        """Publish the ranks' states once a second, and up to a second late."""
        size, uses = self._style.world, self._style.collectives
        while True:
            ranks = range(size)
            states = [RankState(r, "", group_size=size, completed=self._completed * uses) for r in ranks]
            states = [replace(state, pending=uses and state.rank in self._waiting) for state in states]
            await asyncio.sleep(1)
            self.states = states

    async def _rank(self, rank, step):
        saving = None
        try:
            while True:
                step += 1
                for turn in range(2):
                    await asyncio.sleep(self._style.between_saves / 2)
                    await self._barrier(rank, ("train", step, turn))
                if saving:
                    await saving
                saving = asyncio.create_task(self._save(rank, step))
                if not self._style.background:
                    await saving
        finally:
            saving and saving.cancel()

    async def _barrier(self, rank, key, is_seen=True):
        arrived, passed = self._barriers.setdefault(key, (set(), asyncio.Event()))
        arrived.add(rank)
        if len(arrived) == self._style.world:
            self._completed += is_seen
            passed.set()
        self._waiting |= {rank} if is_seen else set()
        await passed.wait()
        self._waiting.discard(rank)

    async def _save(self, rank, step):
        node, style = self._nodes[rank], self._style
        for verb, *words in style.operations(step, rank):
            await asyncio.sleep(self._chance.uniform(0, 0.02))
            if verb in ("write", "note"):
                size = style.size(step) if verb == "write" else 20
                for share in (0, 0.5):
                    node.put(words[0], File(step, int(size * share), size, written=int(now() * 1e9), closed_at=None))
                    await asyncio.sleep(self._chance.uniform(0, 0.05))
                node.close(words[0], size=size, written=int(now() * 1e9))
            elif verb == "rename":
                for name, file in list(node.files.items()):
                    if name == words[0] or name.startswith(f"{words[0]}/"):
                        node.put(target := words[1] + name[len(words[0]) :], file)
                        node.close(target)
                node.delete(words[0])
            elif verb == "link":
                node.put(words[0], File(link=words[1], written=int(now() * 1e9)))
                node.close(words[0])
            elif verb == "delete":
                node.delete(words[0])
            elif verb == "pause":
                await asyncio.sleep(words[0])
            else:
                await self._barrier(rank, (step, *words), is_seen=not style.background)
        await self._barrier(rank, ("done", step), is_seen=False)
        self.finished_step = step


class Job:
    """A simulated job with two seeded faults, each `kill`, `stop` or `spot`.

    `trace` gets (fault, saved, promised, resumed) for each, where the last three are steps.
    """

    def __init__(self, seed):
        self.style, self._chance = Style.from_seed(seed), random.Random(seed)
        self.sync = self._chance.choice(["agent", "sagemaker"])
        self.faults = self._chance.choices(["kill", "kill", "stop", "spot"], k=2)
        self.trace, self.warnings, self.lines = [], [], []
        self._hosts = [f"algo-{number + 1}" for number in range(self.style.world)]
        self._bucket, self._nodes, self._steps = {}, {}, {"checkpoint": 0, "uploaded": 0}
        self._ranks, self.failed_loads = None, 0

    def run(self):
        loop = VirtualLoop()
        try:
            loop.run_until_complete(asyncio.wait_for(self._play(), 1000))
        finally:
            for task in (left := asyncio.all_tasks(loop)):
                task.cancel()
            loop.run_until_complete(asyncio.wait([*left, loop.create_task(asyncio.sleep(0))]))
            loop.close()
        return self

    async def _play(self):
        await asyncio.sleep(1)
        step = await self._start_containers()
        for fault in self.faults:
            self._ranks = Ranks(self.style, self._nodes, self._chance)
            training = asyncio.create_task(self._ranks.run(step))
            await asyncio.sleep(self._chance.uniform(0, 6 + 3 * self.style.between_saves))
            training.cancel()
            for node in self._nodes.values():
                node.kill()
            if fault == "stop":
                await self._checkpoints.roll_back_partial_saves()
                await self._checkpoints.finish(completed=False, stopped_at=now())
            promised = self._steps["uploaded" if fault == "spot" else "checkpoint"]
            try:
                step = await (self._restart() if fault == "kill" else self._start_containers())
            except (Unloadable, JobFailure) as error:
                step = error
            self.trace.append((fault, self._ranks.finished_step, promised, step))
            if not isinstance(step, int):
                return
            self._steps = {"checkpoint": step, "uploaded": self._steps["uploaded"] if fault == "kill" else step}

    async def _start_containers(self):
        if self._nodes:
            await self._checkpoints._watcher.stop(uploads_too=True)
        for task in (task for node in self._nodes.values() for task in node.tasks):
            task.cancel()
        self._nodes = nodes = {}
        nodes |= {host: Node(host, nodes, self._bucket, self.sync, self._chance) for host in self._hosts}
        plan = Plan(["t.py"], resume_from=self.style.pattern, spot=True, checkpoint_sync=self.sync)
        config = NodeConfig(
            "run", Layout(), plan, Topology("algo-1", self._hosts, "", {}, {}), {}, {}, Path(), None, Path()
        )

        async def call(host, request):
            return await nodes[host].answer(request)

        async def gather(orders):
            by_host = orders if isinstance(orders, dict) else dict.fromkeys(nodes, orders)
            return {host: await call(host, order) for host, order in by_host.items()}

        cluster = SimpleNamespace(
            members=nodes,
            stopping=False,
            ranks=lambda: self._ranks.states if self._ranks else [],
            contacts=lambda hosts=None: dict.fromkeys(nodes, Contact()),
        )
        coordinator = SimpleNamespace(
            cluster=cluster, attempt=AttemptConfig(), gather=gather, gather_best_effort=gather
        )
        console = SimpleNamespace(info=self.lines.append, warn=self.warnings.append, event=self._on_event)
        self._checkpoints = CheckpointManager(
            config, nodes["algo-1"].open(), coordinator, call, console, SimpleNamespace(now=now)
        )
        self._resume_policy = ResumePolicy(self._checkpoints, self.style.pattern, console)
        self._manifests = {}
        announce = self._checkpoints._announcer.announce
        self._checkpoints._announcer.announce = lambda kind, m: (
            self._manifests.setdefault(m.number, m),
            announce(kind, m),
        )
        await self._resume_policy.choose_first()
        return await self._resume()

    async def _restart(self):
        await self._resume_policy.choose_next()
        return await self._resume()

    async def _resume(self):
        """Load the checkpoint, and fall back if a file is missing. Files of two saves would not make a script fail."""
        try:
            return await self._load()
        except Unloadable as error:
            self.failed_loads += 1
            await self._resume_policy.choose_next()
            self._checkpoints.died_after_reading = 0
            if None not in error.args[0].values() or not await self._resume_policy.fall_back(Verdict("", ""), []):
                raise
            return await self._load()

    async def _load(self):
        await self._resume_policy.restore()
        steps = {}
        for host, node in self._nodes.items():
            entries = {name.partition("/")[0] for name in (*node.files, *node.folders) if not name.endswith(".tmp")}
            steps[host] = self.style.load(entries, node.step_in, self._resume_policy.choice.manifest.name)
        if len(set(steps.values())) > 1:
            raise Unloadable(steps)
        return steps["algo-1"]

    def _on_event(self, kind, **data):
        """Record the step that an event promises, which is the one that a script would load from that commit."""
        self.lines.append((round(now(), 2), kind, data))
        if kind in self._steps and data["commit"]:
            files = self._manifests[data["commit"]].files

            def step_in(name):
                folder, _, rest = name.partition("/")
                file = files.get(f"{files[folder].link}/{rest}" if rest and folder in files else name)
                return file and file.fingerprint // 100_000

            try:
                self._steps[kind] = self.style.load({name.partition("/")[0] for name in files}, step_in, data["name"])
            except Unloadable as error:
                self.warnings.append(f"{kind} of {data['name']}, which is not complete: {error}")
