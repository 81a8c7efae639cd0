"""The stand-in for the bucket. Our own channels are kept; a local input is only listed, as it may be huge."""

import hashlib
import json
from pathlib import Path

from orchestrator.backends.home import home, write_atomically, write_json
from orchestrator.backends.machine.files import copy_atomically
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import OWN_CHANNELS
from orchestrator.job.request.submission import Upload

BUCKET = "orchestrator-local"
LISTING_VERSION = 1


def store(upload: Upload) -> None:
    prefix = _prefix(upload.uri)
    prefix.mkdir(parents=True, exist_ok=True)
    listing = {}
    for name, contents in upload.files.items():
        if isinstance(contents, Path) and upload.channel not in OWN_CHANNELS:
            listing[name] = str(contents.absolute())
            continue
        listing[name] = name
        if isinstance(contents, bytes):
            write_atomically(prefix / name, contents)
        elif not (prefix / name).exists():
            copy_atomically(contents, prefix / name)
    write_json(prefix.with_suffix(".json"), {"version": LISTING_VERSION, "files": listing})


def stored_files(uri: str) -> dict[str, Path]:
    """Return the path of each file that was staged under the URI, by its name."""
    prefix = _prefix(uri)
    try:
        listing = json.loads(prefix.with_suffix(".json").read_bytes())["files"]
    except (OSError, ValueError) as error:
        raise OrchestratorError(f"what was staged for {uri} is gone from {prefix.parent}; submit again") from error
    return {name: prefix / path for name, path in listing.items()}


def _prefix(uri: str) -> Path:
    return home() / "staged" / hashlib.sha256(uri.encode()).hexdigest()[:24]
