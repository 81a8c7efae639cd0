"""The leader's part in `sync: sagemaker`, which mirrors deletes at once, and uploads in its own time.

So while the newest checkpoint is the only complete one, the synced folder holds a backup, until a later one is in S3.
"""

import asyncio
import math
from collections.abc import Collection, Mapping

from orchestrator.contract.checkpoints import STATE_KEY, Manifest, SavedFile
from orchestrator.node.checkpoints import messages
from orchestrator.node.leader.checkpoints.sync import SyncStrategy, backup_keys, by_host, saved_files
from orchestrator.node.link.calls import call_each

_MAX_STATE_DELAY = 5.0
_CLOCK_SKEW = 0.2


class SageMakerSync(SyncStrategy):
    """Tracks what SageMaker has uploaded, and keeps a backup in the synced folder while one is needed."""

    max_backup_bytes = 0.0  # the largest checkpoint that is worth a second upload
    inherited_keys: Collection[str] = ()  # the backups that an earlier container left
    # The commits whose backup is in S3, whose backup is on its way there, and whose own files are in S3.
    _backup_in_s3 = _backup_uploading = _uploaded = Manifest()
    _uploaded_saves: frozenset[int] = frozenset()
    _commits_in_s3: Collection[int] = ()  # the commits of the last state that is in S3
    _written_at = float("-inf")
    _is_synced = True

    async def step(self, backed_up: Manifest) -> bool:
        """Start a backup if one is needed, check on the uploads, and drop the backups that are no longer needed."""
        newest = self._commits.newest
        await self._renew_state()
        if not newest.name:
            return False
        needs_backup = self._needs_backup(newest)
        if (
            needs_backup
            and not self._backup_uploading.name
            and backed_up.name
            and backup_keys([backed_up]) != backup_keys([self._backup_in_s3])
        ):
            self.in_use = [backed_up]
            if await self._back_up_in_synced_folder(backed_up):
                self._backup_uploading = backed_up
            self.in_use = []
        backup_files = {file.backup_key: file for file in saved_files(self._backup_uploading).values()}
        if self._backup_uploading.number in self._commits_in_s3 and await self._are_uploaded(backup_files):
            self._backup_in_s3, self._backup_uploading, self.inherited_keys = self._backup_uploading, Manifest(), ()
            await self._back_up_in_synced_folder(Manifest())
            self._note_uploaded(self._backup_in_s3)
        if self._uploaded is not newest and newest.number in self._commits_in_s3 and await self._is_uploaded(newest):
            self._uploaded, self._uploaded_saves = newest, self._uploaded_saves | {newest.save}
            self._note_uploaded(newest)
        has_backups = self._backup_in_s3.name or self._backup_uploading.name or self.inherited_keys
        if self._uploaded is newest and not needs_backup and has_backups:
            await self._drop_backups()
        return self._uploaded is not newest or bool(self._backup_uploading.name)

    async def finish(self, hosts: Collection[str], completed: bool) -> None:
        newest = self._commits.newest
        wait_for_sync = dict.fromkeys(hosts, messages.WaitForSync())
        await self._write_state(self._commits_for_state(), is_last=True, completed=completed)
        is_synced = await call_each(self._call, wait_for_sync)
        if not newest.name or len(hosts) < len(self._commits.listings):
            return
        if not await self._is_uploaded(newest):  # another node's upload came after that of the file's owner
            await call_each(self._call, wait_for_sync)
        if any(is_synced.values()) and await self._is_uploaded(newest):
            self._note_uploaded(newest)
            if completed or self.max_backup_bytes < math.inf:  # on spot, a stop may be an interruption
                await self._drop_backups()
                await self._write_state(self._commits_for_state(), is_last=True, completed=completed)

    def _commits_for_state(self) -> list[Manifest]:
        """Return the commits that `state.json` must list: the history, and those that have a backup."""
        manifests = {
            commit.number: commit
            for commit in (self._backup_in_s3, self._backup_uploading, *self._commits.history)
            if commit.number
        }
        return [manifests[number] for number in sorted(manifests)]

    async def _renew_state(self) -> None:
        """Write the state, but not while the last is being uploaded, or frequent saves would keep all from arriving."""
        written = [commit.number for commit in self._written.commits] if self._written else []
        if self._commits_in_s3 != written and await self._are_uploaded({STATE_KEY: SavedFile(0, 0, host=self._leader)}):
            self._commits_in_s3 = written
        now = asyncio.get_running_loop().time()
        is_due = self._commits_in_s3 == written or now > self._written_at + _MAX_STATE_DELAY
        if is_due and await self._write_state(self._commits_for_state()):
            self._written_at = now

    def _needs_backup(self, newest: Manifest) -> bool:
        """Return whether the checkpoint is small enough to back up, and no earlier uploaded one is still in place."""
        if sum(file.size for file in saved_files(newest).values()) > self.max_backup_bytes:
            return False
        earlier = [commit for commit in self._commits.history[:-1] if commit.save in self._uploaded_saves]
        return not any(self._is_in_place(commit.own_files) for commit in earlier)

    def _is_in_place(self, files: Mapping[str, SavedFile]) -> bool:
        listings = self._commits.listings
        infos = ((listings[f.host].files.get(n) if f.host in listings else None, f) for n, f in files.items())
        return all(info and info.matches(file) for info, file in infos)

    async def _back_up_in_synced_folder(self, manifest: Manifest) -> bool:
        """Back up a manifest's files there, and drop the backups that are not in use. An empty manifest only drops."""
        shares = by_host(saved_files(manifest))
        retaining = [*backup_keys([self._backup_in_s3, self._backup_uploading, manifest]), *self.inherited_keys]
        calls = {
            host: messages.BackUpInSyncedFolder(shares.get(host, {}), retaining) for host in self._commits.listings
        }
        return all((await call_each(self._call, calls)).values())

    async def _drop_backups(self) -> None:
        self._backup_in_s3, self._backup_uploading, self.inherited_keys = Manifest(), Manifest(), ()
        await self._back_up_in_synced_folder(Manifest())

    async def _is_uploaded(self, manifest: Manifest) -> bool:
        """Return whether S3 has this commit's version of each file.

        All nodes upload to the same keys, so another node's older version may arrive after the owner's. The owner is
        then told to upload again.
        """
        files = {name: file for name, file in saved_files(manifest).items() if self._is_in_place({name: file})}
        if not self._is_in_place({name: file for name, file in manifest.own_files.items() if not file.link}):
            return False
        names = {
            host: [
                name
                for name in files.keys() & listing.files.keys()
                if host == files[name].host or listing.files[name][:2] != (files[name].size, files[name].fingerprint)
            ]
            for host, listing in self._commits.listings.items()
        }
        if (times := await self._upload_times(names)) is None:
            return False
        again: dict[str, list[str]] = {}
        for host, host_names in times.items():
            for name, uploaded_at in host_names.items():
                owner = files[name].host
                if host != owner and uploaded_at and uploaded_at + _CLOCK_SKEW > times[owner][name]:
                    again.setdefault(owner, []).append(name)
        await call_each(self._call, {host: messages.UploadAgain(host_names) for host, host_names in again.items()})
        return not again

    async def _are_uploaded(self, files: Mapping[str, SavedFile]) -> bool:
        return await self._upload_times({host: list(share) for host, share in by_host(files).items()}) is not None

    async def _upload_times(self, names: Mapping[str, list[str]]) -> dict[str, dict[str, float]] | None:
        """Return the upload times by host, or None until all are uploaded; empty if nothing syncs the folder."""
        answers = await call_each(
            self._call, {host: messages.GetUploadTimes(host_names) for host, host_names in names.items() if host_names}
        )
        self._is_synced = any(answer.is_synced for answer in answers.values()) if answers else self._is_synced
        if not self._is_synced:
            return {}
        if any(len(answer.times) < len(names[host]) for host, answer in answers.items()):
            return None
        return {host: answer.times for host, answer in answers.items()}

    def _note_uploaded(self, manifest: Manifest) -> None:
        if self._is_synced:
            self._on_uploaded(manifest)
