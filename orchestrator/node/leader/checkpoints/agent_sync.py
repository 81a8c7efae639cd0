"""The leader's part in `sync: agent`: each file is uploaded by one node that has it, and then the manifest."""

from collections.abc import Collection
from dataclasses import replace

from orchestrator.contract.checkpoints import Manifest, SavedFile
from orchestrator.node.checkpoints import messages
from orchestrator.node.leader.checkpoints.manifests import linked_from
from orchestrator.node.leader.checkpoints.sync import SyncStrategy, by_host, saved_files
from orchestrator.node.link.calls import call_each


class AgentSync(SyncStrategy):
    """Uploads each commit to the store, sending only the files that the last stored manifest lacks."""

    stored = Manifest()  # the newest in the store
    last_number = 0  # the highest of any manifest there, even a damaged one
    _last_tried = 0
    _state_is_new = False

    async def step(self, backed_up: Manifest) -> bool:
        """Upload that commit if it is new, and any new state. Saves that outrun the uploads are skipped."""
        self._state_is_new |= await self._write_state(())
        is_committed = backed_up.time if backed_up.name else saved_files(backed_up)
        if backed_up.number > self._last_tried and is_committed:
            await self._upload(backed_up)
            self._last_tried = backed_up.number
        if self._state_is_new:
            await self._publish(None)
        return False

    async def finish(self, hosts: Collection[str], completed: bool) -> None:
        await self._write_state((), is_last=True, completed=completed)
        newest = self._commits.manifests.with_logs(self._commits.newest, self._commits.listings)
        if not ((newest.name or saved_files(newest)) and await self._upload(newest, hosts)):
            await self._publish(None)

    async def _upload(self, manifest: Manifest, hosts: Collection[str] | None = None) -> bool:
        """Upload a commit's files from `hosts` or all nodes, and publish it. Returns whether a manifest was stored.

        Nothing is stored if one of the checkpoint's own files changed during its upload.
        """
        before, number = self.stored.files, max(manifest.number, self.stored.number + 1, self.last_number + 1)
        # `files` gathers what needs no more uploading: links, unchanged files, and then each finished upload.
        files = {name: file for name, file in manifest.files.items() if file.link}
        for name, file in manifest.files.items():
            if name in before and _version(before[name]) == _version(file):
                files[name] = replace(
                    file, key=before[name].key, checksum=before[name].checksum, fingerprint=before[name].fingerprint
                )
        has_same_names = files.keys() == before.keys() == manifest.files.keys()
        if has_same_names and files == {name: replace(file, host=files[name].host) for name, file in before.items()}:
            return False
        self.in_use = [manifest]
        shares = by_host({name: file for name, file in manifest.files.items() if name not in files})
        calls = {
            host: messages.UploadFiles(number, share) for host, share in shares.items() if not hosts or host in hosts
        }
        for answer in (await call_each(self._call, calls)).values():
            for name, uploaded in answer.items():
                files[name] = replace(manifest.files[name], **vars(uploaded))
        self.in_use = []
        missing = manifest.files.keys() - files.keys()
        if missing & (manifest.own_files | linked_from(manifest.own_files, manifest.files)).keys():
            return False
        files |= {name: before[name] for name in missing & before.keys()}
        self.last_number = number  # set first, as the manifest may be stored even if the call fails
        await self._publish(stored := replace(manifest, number=number, files=files))
        self.stored = stored
        self._on_uploaded(manifest)
        return True

    async def _publish(self, manifest: Manifest | None) -> None:
        await self._call(self._leader, messages.PublishManifest(manifest))
        self._state_is_new = False


def _version(file: SavedFile) -> tuple[object, ...]:
    """Return what identifies a file's contents. A log's fingerprint is left out, as only its upload takes one."""
    return file.size, file.written, file.link, file.save and file.fingerprint
