"""The leader's calls to a node, for what goes on beside an order. Each has a connection of its own."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator.contract.verdict import Verdict
from orchestrator.node.failure import JobFailure
from orchestrator.node.link import wire
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.system.clock import cancel

Answer = dict[str, Any]
Answering = Callable[[str, Answer], Awaitable[Answer]]  # takes the verb and its details
Call = Callable[[str, str, Answer], Awaitable[Answer]]  # takes the host too


class Calls:
    def __init__(self, host: str, answer: Answering, connector: wire.Connector, bugs: BugReporter) -> None:
        self._host = host
        self._answer = answer
        self._connector = connector
        self._bugs = bugs

    async def call(self, host: str, verb: str, details: Answer) -> Answer:
        """It tries until it is cancelled, so a call must bear repeating. Raises the node's JobFailure."""
        while host != self._host:
            try:
                connection, _ = await self._connector.connect(host, "call")
                # A node that vanishes during a long call must not hold it for ever.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
                try:
                    writer.write(wire.encode({"verb": verb, "details": details}))
                    return _answer_in(await wire.receive(reader))
                finally:
                    writer.transport.abort()
            except wire.BROKEN:
                await asyncio.sleep(wire.HEARTBEAT)
        return await self._answer(verb, details)

    async def serve(self, host: str, connection: socket.socket) -> None:
        """A call ends when the leader hangs up."""
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        replying = None
        try:
            request = await wire.receive(reader, verb=str, details=dict)
            replying = asyncio.create_task(self._reply(request["verb"], request["details"], writer))
            await reader.read(1)
        finally:
            writer.transport.abort()
            await cancel(replying)

    async def _reply(self, verb: str, details: Answer, writer: asyncio.StreamWriter) -> None:
        try:
            reply = wire.encode({"answer": await self._answer(verb, details)})
        except JobFailure as failure:
            reply = wire.encode({"failure": failure.verdict.to_dict()})
        except Exception as error:  # the leader would wait for ever
            reply = wire.encode({"failure": self._bugs.verdict(f"answer `{verb}`", error).to_dict()})
        writer.write(reply)


def _answer_in(reply: Answer) -> Answer:
    with wire.decoding():
        if "failure" in reply:
            raise JobFailure(Verdict.from_dict(reply["failure"]))
        return dict(reply["answer"])


async def call_each(call: Call, verb: str, details: Mapping[str, Answer]) -> dict[str, Answer]:
    """`details` has an entry for each host that is called."""
    tasks = [asyncio.ensure_future(call(host, verb, its)) for host, its in details.items()]
    try:
        return dict(zip(details, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()
