"""The stored format of committed checkpoints. The agent writes these records, and the client reads them."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import STATE_FOLDER

MANIFEST_VERSION = 1
STATE_VERSION = 2
LARGE_FOR_SAGEMAKER = 4e9  # bytes, for its checkpoint sync; AWS publishes no limit
DEFAULT_KEEP = 2
WHOLE_FOLDER = "."  # the name of a checkpoint that is the checkpoint folder itself

# Under `sync: agent`, where the agent uploads to: an s3:// prefix, or on the local backends a folder.
STORE_VARIABLE = "ORCHESTRATOR_CHECKPOINT_STORE"

# Below the run's checkpoint prefix. The state lists the latest manifests under `commits`, oldest first.
STATE_KEY = f"{STATE_FOLDER}/state.json"
BACKUP_FOLDER = f"{STATE_FOLDER}/backup"
RESULTS_FOLDER = f"{STATE_FOLDER}/results"  # the model and output, from the end of training until `finalize` is done
KEPT_SUFFIX = ".kept"  # so that no glob of the script's finds our copies
# Only under `sync: agent`, where a checkpoint exists once its manifest does.
MANIFEST_FOLDER = f"{STATE_FOLDER}/manifests"
UPLOAD_FOLDER = f"{STATE_FOLDER}/uploads"

_SLICE, _SLICES = 8192, 16
_CHUNK = 1 << 18  # small enough to stay in the processor's cache


@dataclass(frozen=True)
class SavedFile:
    """One version of a file or a link in the checkpoint folder."""

    size: int
    fingerprint: int
    written: int = 0  # nanoseconds; 0 for one that was there when the container started, as mtimes do not survive S3
    link: str = ""  # its target, if it is a symbolic link; relative where that lies in the checkpoint folder
    host: str = ""  # a node that has it
    save: int = 0  # the same for files that were saved together; 0 for a log, which no resume depends on
    optional: bool = False  # a side file written before or after the rest of its save; the next save may lack it
    key: str = ""  # where the agent uploaded it, below the prefix
    checksum: int = 0  # the CRC-32 of that upload

    @property
    def backup_key(self) -> str:
        """The key of the file's backup copy, if it has one, under SageMaker's sync."""
        return f"{BACKUP_FOLDER}/{self.size}-{self.fingerprint:08x}-{self.written}{KEPT_SUFFIX}"


@dataclass(frozen=True)
class Manifest:
    """A committed checkpoint, with the files beside it that are not older checkpoints."""

    number: int = 0  # grows with each commit of a run
    name: str = ""  # the checkpoint's file or folder; `.` if it is several files, and empty if there is none yet
    save: int = 0  # the `save` of the checkpoint's own files. Manifests that share it differ only in other files
    time: float = 0  # of the commit, in seconds since the epoch; 0 for a save accepted only as no damage was found
    files: dict[str, SavedFile] = field(default_factory=dict)
    pause: float = 0.0  # the longest gap between two files of its save, in seconds

    @property
    def key(self) -> str:
        return f"{MANIFEST_FOLDER}/{self.number:08}.json"

    @property
    def own_files(self) -> dict[str, SavedFile]:
        """The files of the checkpoint itself, without the other files beside it."""
        return {name: file for name, file in self.files.items() if file.save and file.save == self.save}

    def to_dict(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, **vars(self), "files": pack_files(self.files)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Manifest":
        """Parse a stored manifest. Raises KeyError, TypeError or ValueError if it is damaged."""
        if values["version"] > MANIFEST_VERSION:
            raise OrchestratorError("the checkpoints were written by a later release; upgrade orchestrator")
        files = unpack_files(values["files"])
        for name in [*files, *(file.key for file in files.values() if file.key)]:
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"{name!r} lies outside the checkpoint folder")
        return cls(
            int(values["number"]),
            str(values["name"]),
            int(values["save"]),
            float(values["time"]),
            files,
            float(values.get("pause", 0)),
        )


def pack_files(files: Mapping[str, SavedFile]) -> dict[str, dict[str, Any]]:
    """Convert files to JSON values. Defaults are omitted, as there may be tens of thousands of files."""
    defaults = {known.name: known.default for known in fields(SavedFile)}
    return {name: {k: v for k, v in vars(file).items() if v != defaults[k]} for name, file in files.items()}


def unpack_files(packed: Mapping[str, Mapping[str, Any]]) -> dict[str, SavedFile]:
    known = {known_field.name for known_field in fields(SavedFile)}
    return {name: SavedFile(**{k: v for k, v in dict(file).items() if k in known}) for name, file in packed.items()}


def manifest_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys that name manifests, newest first."""
    return sorted((key for key in keys if re.fullmatch(rf"{re.escape(MANIFEST_FOLDER)}/\d+\.json", key)), reverse=True)


def may_hold_checkpoint(keys: Iterable[str]) -> bool:
    """Return whether these keys include more than the state file and uploads that no manifest has committed."""
    return any(key != STATE_KEY and not key.startswith(f"{UPLOAD_FOLDER}/") for key in keys)


def fingerprint(path: Path) -> int:
    """Return a checksum of slices from all over the file, so that a large one costs no more than a small one."""
    with open(path, "rb") as file:
        value = 0
        for offset, length in fingerprint_slices(os.fstat(file.fileno()).st_size):
            file.seek(offset)
            value = zlib.crc32(file.read(length), value)
        return value


def fingerprint_slices(size: int) -> list[tuple[int, int]]:
    """Return the offset and length of each slice whose CRC-32, in this order, is the fingerprint."""
    if size <= _SLICE * _SLICES:
        return [(0, size)]
    return [((size - _SLICE) * index // (_SLICES - 1), _SLICE) for index in range(_SLICES)]


def checksum(path: Path) -> int:
    """Return the CRC-32 of the entire file."""
    value = 0
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            value = zlib.crc32(chunk, value)
    return value
