"""Streams checkpoint files between nodes. A file takes its name only once it is complete and its checksum matches.

Every function blocks, so call it in a thread.
"""

import contextlib
import os
import socket
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.contract.layout import IGNORED_SUFFIX
from orchestrator.node.link import wire

_CHUNK = 1 << 18  # small enough to stay in the processor's cache between the copy and the checksum
_LONGEST_NAME = 255
_TIMEOUT = 60.0
_CHECKSUM_TIMEOUT = 900.0


class OutsideFolder(PermissionError):
    """A name leads out of the checkpoint folder, through a link or otherwise."""


def inside(folder: Path, name: str) -> Path:
    """Return `folder / name`. Raises OutsideFolder if that leads out of the folder."""
    path = folder / name
    if folder.resolve() not in path.resolve().parents:
        raise OutsideFolder(f"{name!r} lies outside the checkpoint folder")
    return path


def renamed(path: Path, suffix: str) -> Path:
    """Return the path with a suffix added, and with its name shortened if it would be too long for a file system."""
    name = os.fsencode(path.name)
    name = name if len(name) + len(suffix) <= _LONGEST_NAME else b"%08x-%s" % (zlib.crc32(name), name[-150:])
    return path.with_name(os.fsdecode(name) + suffix)


def serve_files(
    connection: socket.socket, folder: Path, find: Callable[[Mapping[str, Any]], Path | None] = lambda _: None
) -> None:
    """Answer the requests of `fetch_file` until the connection closes.

    `find` returns the file for a request, where that is not the one under its name.
    """
    connection.settimeout(_CHECKSUM_TIMEOUT)
    with connection.makefile("rb") as incoming:
        while line := incoming.readline(wire.HELLO_LIMIT * 8):
            request = wire.decode(line, name=str, have=int | None)
            with open(find(request) or inside(folder, request["name"]), "rb", buffering=0) as file:
                if request["have"] is not None and request["have"] == _checksum(file):
                    connection.sendall(wire.encode({"same": True}))
                    continue
                file.seek(0)
                status = os.fstat(file.fileno())
                connection.sendall(wire.encode({"size": status.st_size, "modified": status.st_mtime_ns}))
                checksum, buffer = 0, memoryview(bytearray(_CHUNK))
                while count := file.readinto(buffer):
                    connection.sendall(buffer[:count])
                    checksum = zlib.crc32(buffer[:count], checksum)
                connection.sendall(wire.encode({"checksum": checksum}))


def fetch_file(connection: socket.socket, folder: Path, name: str, size: int, **request: Any) -> None:
    """Fetch one file into `folder`, unless a file of the same size and checksum is already there."""
    target = inside(folder, name)
    have = None
    if target.is_file() and target.stat().st_size == size:
        with open(target, "rb", buffering=0) as file:
            have = _checksum(file)
    connection.settimeout(_TIMEOUT if have is None else _CHECKSUM_TIMEOUT)
    connection.sendall(wire.encode({"name": name, "have": have, **request}))
    with connection.makefile("rb") as incoming:
        header = wire.decode(incoming.readline(wire.HELLO_LIMIT))
        if header.get("same"):
            return
        if wire.require(header, size=int, modified=int)["size"] != size:
            raise wire.ProtocolError(f"{name} changed while it was being fetched")
        connection.settimeout(_TIMEOUT)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = inside(folder, str(renamed(Path(name), IGNORED_SUFFIX)))
        try:
            with open(partial, "wb") as file:
                checksum, left, buffer = 0, size, memoryview(bytearray(_CHUNK))
                while left:
                    count = incoming.readinto(buffer[: min(left, _CHUNK)])
                    if not count:
                        raise EOFError
                    file.write(buffer[:count])
                    checksum, left = zlib.crc32(buffer[:count], checksum), left - count
            if wire.decode(incoming.readline(wire.HELLO_LIMIT), checksum=int)["checksum"] != checksum:
                raise wire.ProtocolError(f"{name} was damaged on the way")
            os.utime(partial, ns=(header["modified"], header["modified"]))
            partial.replace(target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                partial.unlink()


def _checksum(file: BinaryIO) -> int:
    checksum = 0
    while chunk := file.read(_CHUNK):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
