"""This node's part in `sync: agent`: it runs `bucket.py` to upload and download, in a process beside the ranks."""

import json
import math
import os
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.contract.checkpoints import STORE_VARIABLE, UPLOAD_FOLDER, Manifest, SavedFile
from orchestrator.diagnosis.exits import how_it_ended
from orchestrator.diagnosis.tracebacks import last_error
from orchestrator.node.checkpoints.messages import StoreDownload, UploadedFile
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import JobFailure, failure
from orchestrator.node.system.hardware import free_bytes
from orchestrator.node.system.processes import ProcessManager

_MAIN = "import sys; sys.path.insert(0, sys.argv.pop()); from orchestrator.node.checkpoints.bucket import main; main()"
_ALTERNATIVE = "or set `checkpoints: {sync: sagemaker}`."


class StoreClient:
    """Calls the functions of `bucket.py`, each in a new process."""

    def __init__(self, config: NodeConfig, processes: ProcessManager) -> None:
        self._config = config
        self._processes = processes

    async def upload(self, number: int, files: Mapping[str, tuple[SavedFile, Path]]) -> dict[str, UploadedFile]:
        """Upload the files of manifest `number`, and return those that stayed as they were committed."""
        keys = {name: f"{UPLOAD_FOLDER}/{number:08}/{name}" for name in files}
        request = [
            {"path": str(path), "key": keys[name], "is_log": not file.save, "version": [file.size, file.fingerprint]}
            for name, (file, path) in files.items()
        ]
        sent = await self._run("upload", files=request)
        return {name: UploadedFile(key, *sent[key]) for name, key in keys.items() if key in sent}

    async def publish(self, manifest: Manifest | None) -> None:
        folder, keep = self._config.layout.checkpoints, self._config.plan.checkpoint_keep
        await self._run("publish", folder=str(folder), manifest=manifest and manifest.to_dict(), keep=keep)

    async def download(self, folder: Path, is_leader: bool, before_save: int = 0) -> StoreDownload:
        found = await self._run("download", folder=str(folder), is_leader=is_leader, before_save=before_save)
        return StoreDownload(
            found["manifest"] and Manifest.from_dict(found["manifest"]), found["damaged"], found["last"]
        )

    async def _run(self, verb: str, **details: Any) -> Any:
        """Run one function of `bucket.py` in a new process, and return its result. Raises JobFailure."""
        host, path = self._config.topology.host, self._config.scratch / f"request-{uuid.uuid4().hex}"
        if not (store := os.environ.get(STORE_VARIABLE)):
            raise failure("bad-config", host, f"checkpoints.sync is agent, but {STORE_VARIABLE} is not set")
        # Our scratch folder, so that the temporary files of a process that is killed go too.
        environment = {**os.environ, "TMPDIR": str(self._config.scratch)}
        try:
            path.write_text(json.dumps({"verb": verb, **details}))
            command = [sys.executable, "-c", _MAIN, store, str(path), str(Path(__file__).parents[3])]
            exit_code, output = await self._processes.capture(command, None, environment, is_own=True)
            if exit_code:
                error = last_error(output.splitlines()) or f"the transfer {how_it_ended(exit_code)}"
                raise _transfer_failure(host, f"cannot {'read' if verb == 'download' else 'write'} {store}", error)
            return json.loads(path.read_bytes())
        finally:
            path.unlink(missing_ok=True)


def move_to_the_large_volume(folder: Path) -> None:
    """Replace an empty checkpoint folder by a link into /tmp, if that has far more room.

    Without SageMaker's sync, the folder is no volume of its own, and may lie on the small system disk.
    """
    is_plain = not os.path.ismount(folder) and not folder.is_symlink() and not os.listdir(folder)
    if is_plain and (free_bytes("/tmp") or 0) > 2 * (free_bytes(folder) or math.inf):
        target = Path(tempfile.mkdtemp(dir="/tmp"), folder.name)
        target.mkdir()
        folder.rmdir()
        folder.symlink_to(target)


def _transfer_failure(host: str, what: str, error: str) -> JobFailure:
    """Return the failure, with advice, for the error that the transfer process printed."""
    if "No module named 'boto" in error:
        advice = f"Add boto3 to the image or to `requirements`, {_ALTERNATIVE}"
        return failure(
            "missing-module", host, "`checkpoints: {sync: agent}` needs boto3, which the image lacks", advice
        )
    if "No space left" in error:
        return failure("disk-full", host, f"{what}: {error}")
    cause = "access-denied" if "AccessDenied" in error or "Forbidden" in error else "step-failed"
    advice = f"The role needs to list, get, put and delete there, and the nodes a route to S3; {_ALTERNATIVE}"
    return failure(cause, host, f"{what}: {error}", advice)
