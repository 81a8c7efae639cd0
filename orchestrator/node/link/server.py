"""Each agent's port. It lets in only this job's hosts."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from orchestrator.node.config.topology import Topology
from orchestrator.node.failure import failure
from orchestrator.node.link import wire
from orchestrator.node.link.network import addresses_of
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.system.clock import wait_for

Handler = Callable[[str, socket.socket], Awaitable[None]]

_HELLO = {"protocol": int, "run": str, "host": str, "life": str, "purpose": str}
_MOST_STRANGERS = 32  # per address, among connections that have not finished their hello


class Server:
    """Accepts connections from the other agents, and hands each to the handler for its purpose."""

    def __init__(self, topology: Topology, address: str, run: str, incarnation: str, bugs: BugReporter) -> None:
        self.handlers: dict[str, Handler] = {}
        self.refusals: dict[str, wire.Refused] = {}  # why a host of this job was last turned away
        self._topology = topology
        self._run = run
        self._incarnation = incarnation
        self._bugs = bugs
        self._incarnations: dict[str, str] = {}
        self._addresses: dict[str, set[str]] = {}
        self._strangers: dict[str, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        port = topology.endpoints[topology.host][1]
        try:
            self._listener = socket.create_server((address, port), backlog=1024)
        except OSError as error:
            what = f"the agent cannot listen on {address}:{port}: {error.strerror}"
            raise failure(
                "port-in-use", topology.host, what, "Run one agent per node, and keep its port free."
            ) from None
        self._listener.setblocking(False)

    async def serve(self) -> None:
        while True:
            try:
                connection, (address, _) = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            # On loopback all hosts have one address.
            allowed = _MOST_STRANGERS + (len(self._topology.hosts) if address.startswith("127.") else 0)
            if self._strangers.get(address, 0) >= allowed:
                connection.close()
                continue
            self._strangers[address] = self._strangers.get(address, 0) + 1
            task = asyncio.create_task(self._admit(connection, address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _admit(self, connection: socket.socket, address: str) -> None:
        with connection, self._bugs.shown("serve another node"), contextlib.suppress(*wire.BROKEN):
            try:
                hello = await wait_for(wire.read_hello(connection, **_HELLO), wire.ANSWER_WITHIN)
                if hello["run"] != self._run or hello["host"] not in self._topology.endpoints:
                    return
                refusal = await self._refusal(hello, address)
            finally:
                self._strangers[address] -= 1
            answer = (
                {"refused": str(refusal), "unresolved": refusal.unresolved} if refusal else {"life": self._incarnation}
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_sendall(connection, wire.encode(answer))
            if refusal:
                self.refusals[hello["host"]] = refusal
            elif handler := self.handlers.get(hello["purpose"]):
                try:
                    await handler(hello["host"], connection)
                except wire.ProtocolError as error:  # unlike a stranger's, as it comes from an agent of this job
                    self._bugs.show(f"understand {hello['host']}", error)

    async def _refusal(self, hello: dict[str, Any], address: str) -> wire.Refused | None:
        host, here = hello["host"], self._topology.host
        if address not in self._addresses.get(host, ()):
            self._addresses[host] = await asyncio.to_thread(addresses_of, self._topology.endpoints[host][0])
        if not self._addresses[host]:
            return wire.Refused(f"the name {host} does not resolve on {here}", unresolved=True)
        if address not in self._addresses[host]:
            return wire.Refused(f"{host} called from {address}, which is not its address on {here}")
        if hello["protocol"] != wire.PROTOCOL:
            return wire.Refused(f"{host} and {here} run different releases of the agent")
        if self._incarnations.setdefault(host, hello["life"]) != hello["life"]:
            return wire.Refused(f"{host} was started again while {here} ran on")
        return None
