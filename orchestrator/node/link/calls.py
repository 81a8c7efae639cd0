"""The leader's calls to a node: requests that run beside the current order, each on a connection of its own."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from orchestrator.contract.verdict import Verdict
from orchestrator.node.failure import JobFailure
from orchestrator.node.link import wire
from orchestrator.node.link.codec import Request, Result, pack
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.system.clock import cancel


class Call(Request[Result]):
    """A request that leaves the node's current order running. It may be repeated, so it must be idempotent."""


class Caller(Protocol):
    """A function that makes a call to a host, and returns the result."""

    async def __call__(self, host: str, call: Call[Result], /) -> Result: ...


class CallChannel:
    """Makes calls for the leader, and serves them on every node."""

    def __init__(
        self, host: str, answer: Callable[[Call[Any]], Awaitable[object]], connector: wire.Connector, bugs: BugReporter
    ) -> None:
        self._host = host
        self._answer = answer
        self._connector = connector
        self._bugs = bugs

    async def call(self, host: str, call: Call[Result]) -> Result:
        """Make a call, retrying until it is answered or cancelled. Raises the node's JobFailure."""
        message = call.to_message()
        while host != self._host:
            try:
                connection, _ = await self._connector.connect(host, "call")
                # A node that vanishes during a long call must not hold it for ever.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
                try:
                    writer.write(wire.encode(message))
                    packed = _result_in(await wire.receive(reader))
                    break
                finally:
                    writer.transport.abort()
            except wire.BROKEN:
                await asyncio.sleep(wire.HEARTBEAT)
        else:  # packed on the leader's own node too, so that the two sides share no object
            packed = await self._answer_message(message)
        return call.unpack_result(packed)

    async def serve(self, host: str, connection: socket.socket) -> None:
        """Answer the one call on this connection, or give it up when the leader hangs up."""
        reader, writer = await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
        replying = None
        try:
            message = await wire.receive(reader, kind=str, fields=dict)
            replying = asyncio.create_task(self._reply(message, writer))
            await reader.read(1)
        finally:
            writer.transport.abort()
            await cancel(replying)

    async def _answer_message(self, message: dict[str, Any]) -> Any:
        return pack(await self._answer(Call.from_message(message)))

    async def _reply(self, message: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        try:
            reply = wire.encode({"result": await self._answer_message(message)})
        except JobFailure as failure:
            reply = wire.encode({"failure": failure.verdict.to_dict()})
        except Exception as error:  # the leader would wait for ever
            reply = wire.encode({"failure": self._bugs.verdict(f"answer {message['kind']}", error).to_dict()})
        writer.write(reply)


async def call_each(caller: Caller, calls: Mapping[str, Call[Result]]) -> dict[str, Result]:
    """Make each host's call at the same time, and return the results by host."""
    tasks = [asyncio.ensure_future(caller(host, call)) for host, call in calls.items()]
    try:
        return dict(zip(calls, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()


def _result_in(reply: dict[str, Any]) -> Any:
    with wire.decoding():
        if "failure" in reply:
            raise JobFailure(Verdict.from_dict(reply["failure"]))
        return reply["result"]
