"""The standing connection between a node and the leader."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

from orchestrator.diagnosis.silence import Contact
from orchestrator.node.follower.loop import Follower
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.link import wire
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.messages import NodeReport, Order
from orchestrator.node.system.clock import Wakeup, cancel, wait_for

_REDIAL_FIRST, _REDIAL_LATER = 0.02, 0.5
_KNOCK_FIRST, _KNOCK_LATER = 0.25, 4.0
_REDIALLING = {"redialling": True}


def attach_leader(cluster: Cluster, follower: Follower, host: str) -> None:
    """The leader's own node needs no connection."""
    member = cluster.members[host]
    member.send_now = lambda: follower.hear(member.order)

    def exchange() -> None:
        cluster.hear(host, follower.report)
        follower.hear(member.order)

    follower.send_now = exchange


class Downlinks:
    """The leader's end."""

    def __init__(self, cluster: Cluster, connector: wire.Connector) -> None:
        self._cluster = cluster
        self._connector = connector
        self._open: Counter[str] = Counter()

    async def wait_for_goodbyes(self) -> None:
        """Leaving with unread heartbeats resets the connections, which can cost a node its last order."""
        for _ in range(100):
            if not any(self._open[host] and its.order.action == "exit" for host, its in self._cluster.members.items()):
                return
            await asyncio.sleep(0.01)

    async def serve(self, host: str, connection: socket.socket) -> None:
        if await self._converse(host, connection) and self._cluster.members[host].order.action != "exit":
            await self._see_if_gone(host)

    async def _see_if_gone(self, host: str) -> None:
        """An agent that is short of CPU or memory also drops connections, when its timeouts fire."""
        member = self._cluster.members[host]
        heard_at, pause = member.heard_at, _KNOCK_FIRST
        while member.heard_at == heard_at:
            if not await self._connector.is_listening(host):
                member.closed = member.heard_at == heard_at
                self._cluster.wakeup.set()
                return
            await asyncio.sleep(pause)
            pause = min(pause * 2, _KNOCK_LATER)

    async def _converse(self, host: str, connection: socket.socket) -> bool:
        """Returns whether the node hung up unannounced. It answers each heartbeat, and so needs no timer."""
        member = self._cluster.members[host]
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        sent: Order | None = None

        def send() -> None:
            nonlocal sent
            if not writer.is_closing():
                writer.write(wire.encode({} if member.order is sent else member.order.to_dict()))
                sent = member.order

        self._open[host] += 1
        try:
            while (message := await wire.receive(reader)) != _REDIALLING:
                member.send_now = send
                self._cluster.hear(host, NodeReport.from_dict(message) if message else None)
                send()
            return False
        except wire.ProtocolError:
            raise
        except wire.BROKEN:
            # After a silence, the end of a connection only means that the node has given up on that one.
            return not self._cluster.contacts([host]).get(host, Contact()).quiet and self._open[host] == 1
        finally:
            self._open[host] -= 1
            writer.transport.abort()
            self._cluster.wakeup.set()


class Uplink:
    """A worker's end. It dials again at the first sign of trouble, as TCP's own retries grow ever slower."""

    def __init__(self, connector: wire.Connector, leader: str, follower: Follower, bugs: BugReporter) -> None:
        self._connector = connector
        self._bugs = bugs
        self._leader = leader
        self._follower = follower
        self._leader_incarnation: str | None = None
        self._wakeup = Wakeup()
        follower.send_now = self._wakeup.set

    async def keep_up(self) -> None:
        pause = _REDIAL_FIRST
        while True:
            try:
                connection, answer = await self._connector.connect(self._leader, "link")
                pause = _REDIAL_FIRST
                with connection:
                    if self._leader_incarnation not in (None, answer["life"]):
                        raise wire.Refused(f"{self._leader} was started again")
                    self._leader_incarnation = answer["life"]
                    try:
                        await self._converse(connection)
                    except wire.ProtocolError as error:
                        self._bugs.show(f"understand {self._leader}", error)
            except wire.BROKEN as error:
                self._follower.lose(error, closed=isinstance(error, ConnectionRefusedError | wire.Refused))
            except Exception as error:  # if it keeps coming, the leader counts as lost, and the node ends in order
                self._bugs.show("talk to the leader", error)
                pause = _REDIAL_LATER
            await asyncio.sleep(pause)
            pause = min(pause * 1.05, _REDIAL_LATER)

    async def _converse(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        speaking: asyncio.Future[Any] = asyncio.create_task(self._speak(writer.write))
        try:
            while True:
                message = await wait_for(wire.receive(reader), wire.ANSWER_WITHIN)
                self._follower.hear(Order.from_dict(message) if message else None)
        finally:
            if not writer.is_closing():
                writer.write(wire.encode(_REDIALLING))
            writer.transport.abort()
            await cancel(speaking)  # last, as it raises what the task raised

    async def _speak(self, write: Callable[[bytes], None]) -> None:
        sent: NodeReport | None = None
        while True:
            report = self._follower.report
            write(wire.encode({} if report is sent else report.to_dict()))
            sent = report
            await self._wakeup.wait(wire.HEARTBEAT * 1.5)  # the follower rings once a heartbeat, unless it is busy
