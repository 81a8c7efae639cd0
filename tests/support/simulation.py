"""The agents' real protocol on virtual time, with stand-ins for the network and for the work on each node."""

import asyncio
import random
import selectors
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.preflight import NodeFacts
from orchestrator.diagnosis.silence import node_lost
from orchestrator.node import orders
from orchestrator.node.checkpoints import messages
from orchestrator.node.checkpoints.listing import FileInfo, Listing
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.config.topology import Topology
from orchestrator.node.failure import failure
from orchestrator.node.follower.loop import Follower
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.leader.coordinator import Coordinator
from orchestrator.node.leader.job import Leader
from orchestrator.node.model.folder import ModelListing
from orchestrator.node.session import attach_leader
from orchestrator.node.system.clock import Clock


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        loop, self.now = self, 0.0

        class Skipping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits for ever"
                loop.now += timeout
                return []

        super().__init__(Skipping())

    def time(self):
        return self.now


class RecordingConsole:
    """In place of the console."""

    def __init__(self):
        self.verdicts = []

    def log_verdict(self, verdict, **facts):
        self.verdicts.append((verdict, facts["restart"]))

    def info(self, *_, **__):
        pass

    def warn(self, verdict):
        assert verdict.cause != "unknown", verdict

    event = print_verdict = label_attempt = info


@dataclass
class World:
    """What really happened."""

    random: random.Random
    hosts: list
    crash_rate: float = 0.0
    failure_rate: float = 0.0
    running: dict = field(default_factory=dict)  # the attempt whose ranks are alive, by host
    finished: set = field(default_factory=set)  # hosts whose ranks finished, with the attempt
    crashed: set = field(default_factory=set)  # attempts
    finalizing: int = 0
    finalized: int = 0
    published: bool = False
    settled: dict = field(default_factory=dict)
    dead: set = field(default_factory=set)
    violations: list = field(default_factory=list)

    def require(self, holds, rule):
        if not holds:
            self.violations.append(rule)


def plain_result(order, files=None, procs=1):
    """What an order gives on a healthy node whose checkpoint folder holds these files."""
    match order:
        case orders.SetUp():
            return NodeFacts(0, procs, "2", "code", False, None, {})
        case orders.OpenCheckpoints():
            return messages.Inherited()
        case orders.RestoreResults():
            return False
        case orders.ListCheckpoints():
            return messages.FinalSnapshot(Listing(files or {}))
        case orders.RestoreCheckpoint():
            return messages.FolderSnapshot(Listing(files or {}))
        case orders.StopWorkers() | orders.CollectArtifacts():
            return ModelListing(["model.pt"])
    return None


async def empty_answer(call):
    """What a call gives on a node whose checkpoints do not change, and are not synced."""
    match call:
        case messages.WaitForChange():
            await asyncio.sleep(20)
        case messages.WriteState() | messages.BackUp() | messages.BackUpInSyncedFolder():
            return True
        case messages.WaitForSync():
            return False
        case messages.GetUploadTimes():
            return messages.UploadTimes({}, is_synced=False)
    return None


class SimulatedWork:
    def __init__(self, world, host):
        self.on_change = lambda: None
        self._world, self._host = world, host
        self._state = RankState(world.hosts.index(host), host, group_size=len(world.hosts))
        self._stopping = False
        self._version = 0

    def ranks(self, inspect):
        return [self._state] if self._host in self._world.running else []

    def begin_stop(self):
        self._stopping = True

    async def carry_out(self, order, attempt):
        world = self._world
        if work := {orders.StartWorkers: self._train, orders.Finalize: self._finalize}.get(type(order)):
            world.require(not self._stopping, f"{order} began after SIGTERM")
            return await work(attempt.number)
        await asyncio.sleep(world.random.choice([0, 0, 0.01, 0.5]))
        if isinstance(order, orders.StopWorkers | orders.Shutdown):
            world.running.pop(self._host, None)
        elif world.random.random() < world.failure_rate:
            raise failure("step-failed", self._host, f"{type(order).__name__} failed")
        if isinstance(order, orders.Shutdown):
            world.settled[self._host] = order.outcome.state
        world.published = world.published or order == orders.CollectArtifacts(strict=True)
        files = {"last.pt": FileInfo(1, self._version, self._version, writes=self._version)} if self._version else {}
        return plain_result(order, files)

    async def answer(self, call):
        return await empty_answer(call)

    async def _train(self, attempt):
        world = self._world
        world.require(set(world.running.values()) <= {attempt}, "ranks of two attempts ran at once")
        world.running[self._host] = attempt
        self._state = replace(self._state, finished=False, exit_code=None, cause="", idle_for=None)
        await asyncio.sleep(world.random.uniform(0, 3))
        if world.random.random() < 0.3:
            self._version = attempt + 1
        if world.random.random() < world.crash_rate:
            world.crashed.add(attempt)
            cause = world.random.choice(["native-crash", "user-exception", "missing-module"])
            self._state = replace(self._state, cause=cause, error="failed", exit_code=1)
        elif attempt in world.crashed or world.dead:
            self._state = replace(self._state, cause="peer-lost", error="lost a peer", exit_code=1)
        else:
            world.finished.add((self._host, attempt))
            self._state = replace(self._state, finished=True, exit_code=0)
        self.on_change()
        await asyncio.Event().wait()

    async def _finalize(self, attempt):
        world = self._world
        world.require(all((host, attempt) in world.finished for host in world.hosts), "finalize came before the end")
        world.require(not world.finalizing and not world.finalized, "finalize ran twice")
        world.finalizing += 1
        try:
            await asyncio.sleep(world.random.uniform(0, 4))
        finally:
            world.finalizing -= 1
        if world.random.random() < world.failure_rate:
            raise failure("step-failed", self._host, "finalize failed")
        world.finalized += 1


class Simulation:
    def __init__(self, seed, calm=False):
        """A calm one has delays, drops and short cuts, but nothing that should end a job."""
        self._random = chance = random.Random(seed)
        self._hosts = [f"algo-{number}" for number in range(1, chance.randint(1, 4) + 1)]
        self.world = World(chance, self._hosts)
        if not calm:
            self.world.crash_rate, self.world.failure_rate = chance.choice([0, 0.1, 0.4]), chance.choice([0, 0, 0.03])
        self._plan = Plan(["t.py"], finalize=["f.py"], hang_timeout=15, spot=chance.random() < 0.03)
        self._drop_rate, self._delay = chance.choice([0, 0.05, 0.1]), chance.choice([0.001, 0.1, 0.8])
        self._faults = ["blip"] if calm else chance.choices(["blip", "cut", "death", "stop"], k=chance.randint(0, 2))
        self._cut = set()
        self._tasks = {host: [] for host in self._hosts}
        self.followers, self.outcomes, self.consoles = {}, {}, {}

    def run(self):
        loop = VirtualLoop()
        try:
            loop.run_until_complete(asyncio.wait_for(self._play(), 4000))
        finally:
            left = asyncio.all_tasks(loop)
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait([*left, loop.create_task(asyncio.sleep(0))]))
            loop.close()
        return self

    async def _play(self):
        self._cluster = Cluster(self._hosts, clock := Clock())
        nodes = [asyncio.create_task(self._node(host, clock if host == "algo-1" else Clock())) for host in self._hosts]
        for host, task in zip(self._hosts, nodes, strict=True):
            self._tasks[host].append(task)
        for kind in self._faults:
            when, host = self._random.uniform(0.5, 14), self._random.choice(self._hosts)
            asyncio.get_running_loop().call_later(when, self._inject, kind, host)
        await asyncio.wait(nodes)
        for task in (task for tasks in self._tasks.values() for task in tasks if task.done() and not task.cancelled()):
            task.result()

    async def _node(self, host, clock):
        topology = Topology(host, self._hosts, "eth0", {}, {})
        config = NodeConfig("run", Layout(), self._plan, topology, {}, {}, Path(), None, Path())

        def lost(hosts, closed):
            return node_lost(hosts, closed, hosts=self._hosts, procs=1, observer=host, observer_is_cut_off=False)

        self.consoles[host] = console = RecordingConsole()
        self.followers[host] = follower = Follower(config, SimulatedWork(self.world, host), console, clock, lost)
        if topology.is_leader:
            attach_leader(self._cluster, follower, host)
            leader = Leader(
                config,
                Coordinator(self._cluster, AttemptConfig(hang_timeout=15), console, clock, lost),
                lambda _, call: empty_answer(call),
                console,
                clock,
            )
            self._tasks[host].append(asyncio.create_task(leader.lead({})))
        else:
            self._connect(host, follower)
        try:
            self.outcomes[host] = await follower.follow()
        finally:
            self._leave(host)

    def _connect(self, host, follower):
        member = self._cluster.members[host]

        def arrive(report):
            self._cluster.on_message(host, report)
            member.send_now()

        member.send_now = lambda: self._send("algo-1", host, follower.on_message, member.order)
        follower.send_now = lambda: self._send(host, "algo-1", arrive, follower.report)

    def _send(self, sender, receiver, deliver, message):
        gone = self.world.dead | self.outcomes.keys()
        if {sender, receiver} & self._cut or sender in self.world.dead:
            return
        if receiver in gone:
            if receiver == "algo-1":
                self.followers[sender].on_link_error(ConnectionRefusedError(), closed=True)
        elif self._random.random() >= self._drop_rate:
            asyncio.get_running_loop().call_later(self._random.uniform(0, self._delay), deliver, message)

    def _inject(self, kind, host):
        if host in self.outcomes or host in self.world.dead:
            return
        if kind == "stop":
            self.followers[host].stop()
        elif kind == "death":
            self.world.dead.add(host)
            self._tasks[host][0].cancel()
        else:
            self._cut.add(host)
            if kind == "blip":
                asyncio.get_running_loop().call_later(self._random.uniform(0, 2), self._cut.discard, host)

    def _leave(self, host):
        self.world.running.pop(host, None)
        self._cluster.members[host].closed = host not in self._cut
        for task in (*self._tasks[host][1:], self.followers[host]._task):
            if task:
                task.cancel()
