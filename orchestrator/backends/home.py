"""The folder in which this machine keeps its runs and notes, and atomic writes to files there."""

import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

HOME_VARIABLE = "ORCHESTRATOR_HOME"


def home() -> Path:
    if given := os.environ.get(HOME_VARIABLE):
        return Path(given).expanduser().absolute()
    default = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    return Path(os.environ.get("XDG_STATE_HOME") or default).expanduser().absolute() / "orchestrator"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


def write_atomically(path: Path, contents: bytes) -> None:
    """Write a file so that a reader sees the old contents or the new, never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
