"""Puts one node's agent together and runs it. The job's flow is in `leader.py`."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

from orchestrator.node.config.node import Setting
from orchestrator.node.failure import failure
from orchestrator.node.follower.work import NodeWork
from orchestrator.node.link import network
from orchestrator.node.link.wire import Dialler
from orchestrator.node.log.bugs import Bugs
from orchestrator.node.log.console import Console
from orchestrator.node.outcome import Outcome
from orchestrator.node.peer import Peer
from orchestrator.node.system import hardware
from orchestrator.node.system.clock import Clock
from orchestrator.node.system.processes import Children

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


async def run_agent(setting: Setting, console: Console, stop_requested: list[int]) -> Outcome:
    """`stop_requested` holds the signals that came before the agent could handle them."""
    loop, topology, plan = asyncio.get_running_loop(), setting.topology, setting.plan
    loop.set_default_executor(ThreadPoolExecutor(max_workers=32 + 2 * len(topology.hosts)))
    clock, children = Clock(), Children()
    address = network.own_address(topology)
    await _learn_about_node(setting, children, address)

    dialler = Dialler(topology, address, setting.run)
    work = NodeWork(setting, children, console, clock, dialler)
    console.attempt = work.checkpoints.first_attempt
    if not (plan.requirements or plan.prepare or plan.secrets or setting.for_toolkit):  # any of which may change torch
        work.crew.warm_up()
    peer = Peer(setting, work, console, clock, dialler)
    peer.server.handlers["files"] = work.checkpoints.serve
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, peer.follower.stop)
    _introduce(setting, console)
    work.enter("waiting")
    if stop_requested:
        peer.follower.stop()

    async def report_usage() -> None:
        with Bugs(console, topology.host).shown("report usage"):  # which no job should end for
            await work.usage.report(work.crew.states)

    try:
        return await peer.run(report_usage())
    finally:
        await children.kill_all()


async def _learn_about_node(setting: Setting, children: Children, address: str) -> None:
    topology = setting.topology
    try:
        setting.gpus = await hardware.list_gpus(children)
    except OSError as error:
        raise failure("gpu-fault", topology.host, str(error)) from None
    setting.master = topology.endpoints[topology.leader][0]
    if topology.is_leader and address not in await asyncio.to_thread(network.addresses_of, setting.master):
        setting.master = address  # its own name resolves late, or to another interface


def _introduce(setting: Setting, console: Console) -> None:
    topology = setting.topology
    console.say(
        f"{topology.host} is node {topology.node_rank} of {len(topology.hosts)}, led by {topology.leader}: "
        f"{setting.procs} rank(s), {len(setting.gpus)} GPU(s), interface {topology.interface}, "
        + hardware.describe_efa()
    )
    if compat := hardware.cuda_compat_folder():
        console.say(
            f"the host's driver is older than the image's, so CUDA is loaded from {compat}; "
            f"{hardware.COMPAT_SWITCH}=0 in `env` turns that off"
        )
    console.event(
        "started",
        nodes=len(topology.hosts),
        node_rank=topology.node_rank,
        procs_per_node=setting.procs,
        gpus=len(setting.gpus),
        cpus=hardware.cpu_count(),
        memory_bytes=hardware.memory_bytes(),
        interface=topology.interface,
        efa=hardware.has_efa(),
    )
