"""Lists checkpoint files, and tells from a file's own format whether it is complete."""

import json
import math
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from orchestrator.contract.layout import MARKER_SUFFIXES, STATE_FOLDER

_TEMPORARY_PREFIXES, _TEMPORARY_SUFFIXES = (".tmp", "tmp-checkpoint-"), (".tmp", ".temp", ".part", ".partial")
_ZIP_END = b"PK\x05\x06"
_ZIP_TAIL = 22 + (1 << 16)  # its last record, and the longest comment
_LARGEST_HEADER = 128 << 20


class FileStat(NamedTuple):
    """The parts of a file's status that show whether it has changed."""

    size: int
    modified: int  # nanoseconds
    inode: int


def scan(folder: Path) -> tuple[dict[str, FileStat], list[str]]:
    """Return the user's files and links, and the subfolders. Omits SageMaker's markers and temporary names."""
    files, folders = {}, [""]
    for parent in folders:
        try:
            entries = list(os.scandir(folder / parent))
        except OSError:
            continue
        for entry in entries:
            name = f"{parent}/{entry.name}" if parent else entry.name
            if (
                name == STATE_FOLDER
                or name.endswith(MARKER_SUFFIXES + _TEMPORARY_SUFFIXES)
                or entry.name.startswith(_TEMPORARY_PREFIXES)
            ):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(name)
            elif (entry.is_symlink() or entry.is_file()) and (stat := stat_of(entry.path)):
                files[name] = stat
    return files, folders[1:]


def stat_of(path: Path | str) -> FileStat | None:
    """Return the stat of a file or of a link itself, or None if there is none."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return FileStat(status.st_size, status.st_mtime_ns, status.st_ino)


def is_complete(path: Path) -> bool | None:
    """Return whether the file is as long as its own header or trailer says, or None if its format does not tell."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(16)
        if head.startswith(b"PK\x03\x04"):  # torch.save. A .distcp file is several of them, with raw bytes between
            file.seek(max(size - _ZIP_TAIL, 0))
            tail = file.read()
            end = tail.rfind(_ZIP_END)
            if end >= 0 and end + 22 + int.from_bytes(tail[end + 20 : end + 22], "little") == len(tail):
                return None if path.suffix == ".distcp" else True
            return None if end >= 0 and end + 22 <= len(tail) else False
        if path.suffix == ".safetensors" and head[8:9] == b"{":
            return _safetensors_size(file) == size
        if head.startswith(b"\x93NUMPY"):
            return None if (least := _npy_size(file)) is None else size >= least
        if head[:2] in (b"\x80\x03", b"\x80\x04", b"\x80\x05") and path.suffix in (".pkl", ".pickle"):
            file.seek(size - 1)  # joblib ends its pickles likewise
            return None if file.read() == b"." else False
    return None


def find_mentions(path: Path, names: re.Pattern[bytes]) -> set[str]:
    """Return the matches of `names` in the file's first megabytes, where trainers record their best checkpoint."""
    with open(path, "rb") as file:
        return set(map(os.fsdecode, names.findall(file.read(4 << 20))))


def _npy_size(file: BinaryIO) -> int | None:
    """Return the size that a .npy header implies, or None for an array of objects or records."""
    file.seek(0)
    start = file.read(4096)
    header = re.search(rb"'descr': '[<>|=][biufc](\d+)'.*?'shape': \(([\d, ]*)\).*?\n", start)
    if not header:
        return None
    return header.end() + int(header[1]) * math.prod(map(int, re.findall(rb"\d+", header[2])))


def _safetensors_size(file: BinaryIO) -> int | None:
    """Return the size that a safetensors header implies, or None if the header cannot be parsed."""
    try:
        file.seek(0)
        (length,) = struct.unpack("<Q", file.read(8))
        tensors = json.loads(file.read(min(length, _LARGEST_HEADER)))
        ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
        return int(8 + length + max(ends, default=0))
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, IndexError):
        return None
