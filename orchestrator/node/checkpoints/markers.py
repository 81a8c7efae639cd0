"""Tells what SageMaker's sync has uploaded from this node, by the marker files that it leaves."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable

from orchestrator.contract.layout import MARKER_SUFFIXES, STATE_FOLDER, UPLOADED_SUFFIX, UPLOADING_SUFFIX
from orchestrator.node.checkpoints.folder import CheckpointFolder
from orchestrator.node.checkpoints.integrity import stat_of

_SETTLED_AFTER = 0.3  # the upload of an older version may end after the file has changed
_IDLE_TIMEOUT, _TOTAL_TIMEOUT = 30.0, 3600.0  # seconds without a sign of the sync, and in all


class SyncMarkers:
    """Reads the markers beside the checkpoint files, and waits for the uploads that they confirm."""

    def __init__(self, folder: CheckpointFolder, is_configured: bool) -> None:
        self.is_synced = is_configured  # or once a marker has been seen
        self._folder = folder
        self._inherited = {name: stat_of(folder.path / name) for name in self._agent_files()}
        self._given_up = False

    def uploaded_at(self, names: Iterable[str]) -> dict[str, float]:
        """Return the upload time of each file that is in S3 as it is here; 0 for one that came from there. Blocks."""
        times = {}
        for name in names:
            path = self._folder.path / name
            stat, marker = stat_of(path), stat_of(f"{path}{UPLOADED_SUFFIX}")
            is_uploading = os.path.lexists(f"{path}{UPLOADING_SUFFIX}")
            self.is_synced |= bool(marker) or is_uploading
            if not stat:
                continue
            changed_at = self._folder.changed_at(name)
            if name.startswith(f"{STATE_FOLDER}/"):
                changed_at = 0 if self._inherited.get(name) == stat else stat.modified / 1e9
            if not changed_at:
                times[name] = 0.0
            elif marker and not is_uploading and changed_at <= marker.modified / 1e9 <= time.time() - _SETTLED_AFTER:
                times[name] = marker.modified / 1e9
        return times

    async def flush(self, is_too_late: Callable[[], bool]) -> list[str]:
        """Wait for all uploads, as SageMaker promises none after the container ends. Returns those unconfirmed."""
        await asyncio.to_thread(self._folder.poll)
        files = self._folder.files.items()
        pending = {name for name, info in files if not info.link and info.condition != "open"} | set(
            self._agent_files()
        )
        began = progressed_at = time.monotonic()
        while pending:
            done = await asyncio.to_thread(self.uploaded_at, pending)
            pending = {name for name in pending - done.keys() if os.path.lexists(self._folder.path / name)}
            if done or any(os.path.lexists(f"{self._folder.path / name}{UPLOADING_SUFFIX}") for name in pending):
                progressed_at = time.monotonic()
            now = time.monotonic()
            self._given_up |= bool(pending) and (
                now - progressed_at > _IDLE_TIMEOUT or now - began > _TOTAL_TIMEOUT or is_too_late()
            )
            if not self.is_synced or self._given_up:
                break
            await asyncio.sleep(0.05 if pending else 0)
        return sorted(pending) if self.is_synced else []

    def _agent_files(self) -> list[str]:
        """Return the files in the agent's own folder, without their markers."""
        paths = (
            path for path in (self._folder.path / STATE_FOLDER).rglob("*") if path.is_file() and not path.is_symlink()
        )
        names = (str(path.relative_to(self._folder.path)) for path in paths)
        return [name for name in names if not name.endswith(MARKER_SUFFIXES)]
