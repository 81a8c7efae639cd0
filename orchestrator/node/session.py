"""The standing connection between a follower and the leader, which carries `messages.py`. `{}` is a heartbeat."""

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
from orchestrator.node.messages import NodeReport, NumberedOrder
from orchestrator.node.orders import Exit
from orchestrator.node.system.clock import Wakeup, cancel, wait_for

_RECONNECT_FIRST, _RECONNECT_LATER = 0.02, 0.5
_LIVENESS_CHECK_FIRST, _LIVENESS_CHECK_LATER = 0.25, 4.0
_RECONNECTING = {"reconnecting": True}


def attach_leader(cluster: Cluster, follower: Follower, host: str) -> None:
    """Join the leader's own node to the cluster, which needs no connection."""
    member = cluster.members[host]
    member.send_now = lambda: follower.on_message(member.order)

    def exchange() -> None:
        cluster.on_message(host, follower.report)
        follower.on_message(member.order)

    follower.send_now = exchange


class Downlinks:
    """The leader's end of each follower's connection."""

    def __init__(self, cluster: Cluster, connector: wire.Connector) -> None:
        self._cluster = cluster
        self._connector = connector
        self._open: Counter[str] = Counter()

    async def wait_for_goodbyes(self) -> None:
        """Give the followers a second to hang up first.

        Leaving with unread heartbeats resets the connections, which can cost a node its last order.
        """
        for _ in range(100):
            if not any(self._open[host] and self._may_exit(host) for host in self._cluster.members):
                return
            await asyncio.sleep(0.01)

    async def serve(self, host: str, connection: socket.socket) -> None:
        if await self._exchange(host, connection) and not self._may_exit(host):
            await self._see_if_gone(host)

    def _may_exit(self, host: str) -> bool:
        return isinstance(self._cluster.members[host].order.order, Exit)

    async def _see_if_gone(self, host: str) -> None:
        """Mark a node as closed once its port is: one that is merely short of CPU or memory also drops connections."""
        member = self._cluster.members[host]
        heard_at, pause = member.heard_at, _LIVENESS_CHECK_FIRST
        while member.heard_at == heard_at:
            if not await self._connector.is_listening(host):
                member.closed = member.heard_at == heard_at
                self._cluster.wakeup.set()
                return
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LIVENESS_CHECK_LATER)

    async def _exchange(self, host: str, connection: socket.socket) -> bool:
        """Answer each of the node's messages until the connection ends, and return whether it ended unannounced."""
        member = self._cluster.members[host]
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        sent: NumberedOrder | None = None

        def send() -> None:
            nonlocal sent
            if not writer.is_closing():
                writer.write(wire.encode({}) if member.order is sent else member.order.encoded)
                sent = member.order

        self._open[host] += 1
        try:
            while (message := await wire.receive(reader)) != _RECONNECTING:
                member.send_now = send
                self._cluster.on_message(host, NodeReport.from_dict(message) if message else None)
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
    """A follower's end of the connection. It reconnects at the first error, as TCP's own retries grow ever slower."""

    def __init__(self, connector: wire.Connector, leader: str, follower: Follower, bugs: BugReporter) -> None:
        self._connector = connector
        self._bugs = bugs
        self._leader = leader
        self._follower = follower
        self._leader_incarnation: str | None = None
        self._wakeup = Wakeup()
        follower.send_now = self._wakeup.set

    async def keep_connected(self) -> None:
        pause = _RECONNECT_FIRST
        while True:
            try:
                connection, answer = await self._connector.connect(self._leader, "link")
                pause = _RECONNECT_FIRST
                with connection:
                    if self._leader_incarnation not in (None, answer["life"]):
                        raise wire.Refused(f"{self._leader} was started again")
                    self._leader_incarnation = answer["life"]
                    try:
                        await self._exchange(connection)
                    except wire.ProtocolError as error:
                        self._bugs.show(f"understand {self._leader}", error)
            except wire.BROKEN as error:
                self._follower.on_link_error(error, closed=isinstance(error, ConnectionRefusedError | wire.Refused))
            except Exception as error:  # if it keeps coming, the leader counts as lost, and the node ends in order
                self._bugs.show("talk to the leader", error)
                pause = _RECONNECT_LATER
            await asyncio.sleep(pause)
            pause = min(pause * 1.05, _RECONNECT_LATER)

    async def _exchange(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        sending: asyncio.Future[Any] = asyncio.create_task(self._send_reports(writer.write))
        try:
            while True:
                message = await wait_for(wire.receive(reader), wire.ANSWER_WITHIN)
                self._follower.on_message(NumberedOrder.from_dict(message) if message else None)
        finally:
            if not writer.is_closing():
                writer.write(wire.encode(_RECONNECTING))
            writer.transport.abort()
            await cancel(sending)  # last, as it raises what the task raised

    async def _send_reports(self, write: Callable[[bytes], None]) -> None:
        sent: NodeReport | None = None
        while True:
            report = self._follower.report
            write(wire.encode({} if report is sent else report.to_dict()))
            sent = report
            await self._wakeup.wait(wire.HEARTBEAT * 1.5)  # the follower wakes it once a heartbeat, unless it is busy
