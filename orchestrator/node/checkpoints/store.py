"""This node's checkpoint folder, as the leader's orders and calls see it."""

import asyncio
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.contract.checkpoints import LARGE_FOR_SAGEMAKER, Manifest, SavedFile, unpack_files
from orchestrator.contract.layout import SAGEMAKER_ROOT, STATE_FOLDER, STOPPED_EXIT_CODE
from orchestrator.contract.names import name_some
from orchestrator.diagnosis.evidence import RankState, blame_nodes
from orchestrator.node.checkpoints import migration
from orchestrator.node.checkpoints.backups import Backups
from orchestrator.node.checkpoints.folder import CheckpointFolder
from orchestrator.node.checkpoints.listing import Listing
from orchestrator.node.checkpoints.markers import Markers
from orchestrator.node.checkpoints.names import is_log
from orchestrator.node.checkpoints.restoring import Restoring
from orchestrator.node.checkpoints.state import CheckpointState, drop_results, recover_results, stash_results
from orchestrator.node.checkpoints.uploads import Uploads, move_to_the_large_volume
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import failure
from orchestrator.node.link import wire
from orchestrator.node.log.console import Console
from orchestrator.node.system.clock import wait_for
from orchestrator.node.system.files import list_files
from orchestrator.node.system.processes import ProcessManager

_SAVE_GRACE = 3.0
_LONGEST_POLL = 20.0

Answer = dict[str, Any]
Packed = dict[str, dict[str, Any]]  # files, as in a manifest


class NodeCheckpoints:
    def __init__(
        self, config: NodeConfig, children: ProcessManager, console: Console, connector: wire.Connector
    ) -> None:
        self.is_too_late: Callable[[], bool] = lambda: False  # to wait for uploads
        self._config = config
        self._plan = plan = config.plan
        self._console = console
        self._path = config.layout.checkpoints
        if plan.checkpoint_sync != "sagemaker" and str(config.layout.root) == SAGEMAKER_ROOT:
            move_to_the_large_volume(self._path)
        self.folder = CheckpointFolder(self._path, plan.resume_from, plan.checkpoint_guard)
        self.state = CheckpointState.load(self._path)
        self._backups = Backups(self.folder, config.scratch, plan.resume_from, self._warn_of_room)
        self._restoring = Restoring(config, self.folder, self._backups, console, connector)
        self._markers = Markers(self.folder, config.layout.checkpoint_config.exists())
        self._uploads = Uploads(config, children)
        self._in_store: Answer = {}
        self._resting = threading.Event()
        self._resting.set()
        self._news = asyncio.Event()
        self._died_at = 0.0
        self._signalled_at = 0
        self._exited_well = False
        self._has_warned = False

    @property
    def first_attempt(self) -> int:
        return self.state.attempt + 1 if self.state.run == self._config.run else 0

    async def open(self) -> Answer:
        """Gets what an earlier container or run has left. The leader's answer has its state."""
        if self._plan.checkpoint_sync == "agent":
            await self._download()
        if self._plan.checkpoint_guard and not self.state.commits:
            for name in await asyncio.to_thread(migration.put_back_whole_copies, self._path, self._plan.resume_from):
                await asyncio.to_thread(self.folder.note_download, None)
                self._console.info(f"{name} was torn; its last whole copy is back in place")
        if not self._config.topology.is_leader:
            return {}
        return {"state": self.state.to_dict(), "first_attempt": self.first_attempt, **self._in_store}

    def watch(self) -> None:
        """Until `stop_watching`."""
        self._died_at, self._signalled_at, self._resting = 0, 0, threading.Event()
        threading.Thread(target=self._look_until, args=(self._resting, asyncio.get_running_loop()), daemon=True).start()

    def note_ending(self, is_death: bool) -> None:
        self.folder.note_ending(is_death)
        self._died_at = self._died_at or time.time() * is_death

    async def let_saves_finish(self) -> None:
        """Before ranks are ended: a save that needs a moment more is worth the wait."""
        deadline = time.monotonic() + _SAVE_GRACE
        while await asyncio.to_thread(self._is_being_written) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def note_signal(self) -> None:
        self._signalled_at = self._signalled_at or time.time_ns()
        self.folder.note_signal()

    def stop_watching(self, ranks: Sequence[RankState]) -> None:
        if not self._resting.is_set():
            self._resting.set()
            self.folder.note_ending(is_death=False)  # whatever was left running has been killed
            self._exited_well = all(state.exit_code in (0, STOPPED_EXIT_CODE) for state in ranks)

    async def survey(self) -> Answer:
        """Once no rank runs."""
        self._backups.interrupted = True
        try:
            backups = await asyncio.to_thread(self._backups.keys)
        finally:
            self._backups.interrupted = False
        await asyncio.to_thread(self.folder.look)
        read_at = self.folder.reads.last_at
        return {
            **self._listing(backups),
            "died_after_reading": max(self._died_at - read_at, 0) if self._died_at and read_at else None,
            "exited_well_after": self._signalled_at if self._exited_well else None,
            "linked": await asyncio.to_thread(self._linked_from_the_model),
        }

    async def restore(self, lacking: Packed, needed: list[int], set_aside: list[str], prune: list[str]) -> Answer:
        await asyncio.to_thread(self._restoring.prune, prune)
        await self._restoring.restore(unpack_files(lacking), needed, set_aside)
        await asyncio.to_thread(self.folder.begin_attempt)
        return self._listing()

    async def serve(self, host: str, connection: socket.socket) -> None:
        await asyncio.to_thread(self._restoring.serve, connection)

    async def answer(self, verb: str, details: Answer) -> Answer:
        """A call from the leader, which may come at any time."""
        answer: Answer | None = await getattr(self, f"_answer_{verb}")(**details)
        return answer or {}

    def record_trained(self, command: str, files: list[str]) -> Answer | None:
        """It blocks. Without room for the record, an interruption leads back to the last checkpoint instead."""
        is_risky = self._plan.checkpoint_sync == "sagemaker" and not self._plan.spot
        most = 0 if self._plan.checkpoint_sync == "off" else LARGE_FOR_SAGEMAKER if is_risky else math.inf
        self.state.trained = stash_results(self._config.layout, command, files, most)
        self.state.save(self._path)
        return self.state.trained

    def recover_trained(self, command: str) -> bool:
        """It blocks."""
        return recover_results(self._config.layout, self.state.trained, command)

    async def close(self) -> None:
        left = await self._markers.flush(self.is_too_late) if self._plan.checkpoint_sync == "sagemaker" else []
        if left := [name for name in left if not is_log(name)]:
            summary = f"{self._config.topology.host}: SageMaker has not confirmed the upload of {name_some(left)}"
            advice = "`checkpoints: {sync: agent}` uploads the newest checkpoint first, and whole or not at all."
            self._console.warn(blame_nodes("checkpoint-sync", [self._config.topology.host], summary, advice=advice))
        await asyncio.to_thread(self._backups.remove_all)

    async def _answer_listing(self, after: int) -> Answer | None:
        """Once it is newer than the leader's."""
        with contextlib.suppress(asyncio.TimeoutError):
            while self.folder.serial <= after:
                self._news.clear()
                await wait_for(self._news.wait(), _LONGEST_POLL)
            return self._listing()
        return None

    async def _answer_keep(self, files: Packed, retaining: list[str]) -> Answer:
        return {"kept": await asyncio.to_thread(self._backups.keep, unpack_files(files), retaining)}

    async def _answer_hold_in_sync(self, files: Packed, retaining: list[str]) -> Answer:
        held = await asyncio.to_thread(self._backups.hold_in_sync, unpack_files(files), retaining)
        if not files:  # a commit has reached S3
            await asyncio.to_thread(migration.remove_whole_copies, self._path)
        return {"held": held}

    async def _answer_prune(self, names: list[str]) -> None:
        await asyncio.to_thread(self._restoring.prune, names)

    async def _answer_uploaded(self, names: list[str]) -> Answer:
        return {"times": await asyncio.to_thread(self._markers.uploaded_at, names), "synced": self._markers.is_synced}

    async def _answer_upload_again(self, names: list[str]) -> None:
        await asyncio.to_thread(self.folder.touch, names)

    async def _answer_flush(self) -> Answer:
        return {"left": await self._markers.flush(self.is_too_late), "synced": self._markers.is_synced}

    async def _answer_write_state(self, state: Answer, forget_trained: bool = False) -> Answer:
        """Not before the first file: scripts take a folder that is not empty for a sign to resume."""
        self.state = CheckpointState.from_dict(state)
        if is_written := bool(self.folder.files or self.state.commits or (self._path / STATE_FOLDER).exists()):
            await asyncio.to_thread(self.state.save, self._path)
        if forget_trained:
            await asyncio.to_thread(drop_results, self._config.layout)
        return {"written": is_written}

    async def _answer_upload(self, number: int, files: Packed) -> Answer:
        def sources() -> dict[str, tuple[SavedFile, Any]]:
            found = {}
            for name, file in unpack_files(files).items():
                in_place = not file.save or self.folder.stamp_holding(name, file)
                if path := (file.save and self._backups.path_of(file)) or (in_place and self._path / name):
                    found[name] = file, path
                    self.folder.reads.expect_open(name) if path == self._path / name else None
            return found

        return await self._uploads.upload(number, await asyncio.to_thread(sources))

    async def _answer_publish(self, manifest: Answer | None) -> None:
        await self._uploads.run("publish", folder=str(self._path), manifest=manifest, keep=self._plan.checkpoint_keep)

    async def _answer_download_before(self, save: int) -> Answer:
        """Into the backups, the stored checkpoint before this one."""
        staging = self._backups.staging()
        found: Answer = await self._uploads.run("download", folder=str(staging), is_leader=False, not_save=save)
        for name, file in Manifest.from_dict(found["manifest"]).files.items() if found["manifest"] else ():
            self._backups.note_set_aside(file, staging / name)
        return found

    async def _download(self) -> None:
        topology = self._config.topology
        self._in_store = await self._uploads.run("download", folder=str(self._path), is_leader=topology.is_leader)
        manifest = self._in_store["manifest"] and Manifest.from_dict(self._in_store["manifest"])
        if self._in_store["damaged"] and not manifest:
            what = f"no stored checkpoint is whole: {name_some(self._in_store['damaged'])}"
            raise failure("checkpoint-damaged", topology.host, what)
        await asyncio.to_thread(self.folder.note_download, manifest.files if manifest else None)
        self.state = CheckpointState.load(self._path)
        self.state.commits = [manifest] if manifest else self.state.commits

    def _listing(self, backups: list[str] | None = None) -> Answer:
        folder = self.folder
        serial, listing = folder.serial, Listing(folder.files, folder.folders, backups or [], folder.lists_all)
        return {"serial": serial, "listing": listing.to_dict(), "count": folder.count, "read": folder.was_read}

    def _linked_from_the_model(self) -> list[str]:
        model, folder = self._config.layout.model, f"{self._path.resolve()}/"
        targets = (os.path.realpath(model / name) for name in list_files(model) if (model / name).is_symlink())
        return [target.removeprefix(folder) for target in targets if target.startswith(folder)]

    def _look_until(self, resting: threading.Event, loop: asyncio.AbstractEventLoop) -> None:
        told = None
        while not resting.is_set():
            began = time.thread_time()
            with contextlib.suppress(OSError):
                self.folder.look()
                self._backups.make_room()
            if self.folder.serial != told:
                told = self.folder.serial
                loop.call_soon_threadsafe(self._news.set)
            resting.wait(max(0.02, 5 * (time.thread_time() - began)))  # however large the folder, part of one core
            self.folder.wait_for_a_change()

    def _is_being_written(self) -> bool:
        self.folder.look()
        copies = [copy for name, copy in self.folder.files.items() if not is_log(name)]
        # The files of one checkpoint follow each other within moments.
        just_now = any(abs(time.time_ns() - copy.written) < 0.1e9 for copy in copies)
        return just_now or any(copy.condition == "open" for copy in copies)

    def _warn_of_room(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned, host = True, self._config.topology.host
            advice = "A kill during the next save may now cost that checkpoint. Raise `volume_size`, or keep fewer."
            self._console.warn(blame_nodes("disk-full", [host], f"{host}: {what}", advice=advice))
