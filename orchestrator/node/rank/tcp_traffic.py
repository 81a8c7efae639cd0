"""Reads the bytes that each TCP socket has moved from the kernel's socket diagnostics, as /proc does not count them."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# From Linux's netlink.h, sock_diag.h, inet_diag.h and tcp.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_TCP_INFO, _ALL_STATES = 2, 0xFFFFFFFF
_HEADER, _RECORD, _INODE_AT, _BYTES_AT = 16, 72, 68, 120


class Traffic(NamedTuple):
    """One TCP socket's two ports, its peer's address, and the bytes that it has sent and received."""

    ports: tuple[int, int]
    peer: str
    moved: int


def read_traffic() -> dict[int, Traffic] | None:
    """Return the traffic of all TCP sockets by inode, or None if the kernel does not report it."""
    try:
        return dict(_dump(socket.AF_INET)) | _optional(socket.AF_INET6)
    except (OSError, AttributeError, struct.error):
        return None


def _optional(family: int) -> dict[int, Traffic]:
    try:
        return dict(_dump(family))
    except OSError:
        return {}


def _dump(family: int) -> Iterator[tuple[int, Traffic]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _ALL_STATES)
        kernel.send(struct.pack("=IHH8x", _HEADER + len(request), _BY_FAMILY, _DUMP_REQUEST) + request)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind = struct.unpack_from("=IH", data, offset)
                if kind == _ERROR or (kind == _DONE and struct.unpack_from("=i", data, offset + _HEADER)[0]):
                    raise OSError("the kernel has no socket diagnostics")
                if kind == _DONE:
                    return
                yield _parse(family, data[offset + _HEADER : offset + length])
                offset += (length + 3) & ~3


def _parse(family: int, record: bytes) -> tuple[int, Traffic]:
    moved, offset = 0, _RECORD
    while offset < len(record):
        length, kind = struct.unpack_from("=HH", record, offset)
        if kind == _TCP_INFO:
            moved = sum(struct.unpack_from("=QQ", record, offset + 4 + _BYTES_AT))
        offset += (max(length, 4) + 3) & ~3
    peer = socket.inet_ntoa(record[24:28] if family == socket.AF_INET else record[36:40])
    return struct.unpack_from("=I", record, _INODE_AT)[0], Traffic(struct.unpack_from("!HH", record, 4), peer, moved)
