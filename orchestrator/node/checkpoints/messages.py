"""The leader's calls about checkpoints, and what a node answers to these and to orders. `service.py` serves them."""

from dataclasses import dataclass, field

from orchestrator.contract.checkpoints import Manifest, SavedFile
from orchestrator.node.checkpoints.listing import Listing
from orchestrator.node.checkpoints.state import CheckpointState
from orchestrator.node.link.calls import Call


@dataclass(frozen=True)
class StoreDownload:
    """What a node found in the store, under `sync: agent`."""

    manifest: Manifest | None = None  # of the newest complete checkpoint, which it downloaded
    damaged: list[str] = field(default_factory=list)  # newer ones that it skipped
    last_number: int = 0  # of any manifest there


@dataclass(frozen=True)
class Inherited:
    """What an earlier container or run has left for this one."""

    state: CheckpointState = field(default_factory=CheckpointState)
    first_attempt: int = 0
    downloaded: StoreDownload = field(default_factory=StoreDownload)


@dataclass(frozen=True)
class FolderSnapshot:
    """A node's checkpoint folder at one moment."""

    listing: Listing = field(default_factory=Listing)
    serial: int = 0  # grows with every change
    file_count: int = 0  # also of those that were too many to list
    was_read: bool | None = None  # whether the script has opened its checkpoint; None if that cannot be told


@dataclass(frozen=True)
class FinalSnapshot(FolderSnapshot):
    """A node's checkpoint folder once no rank runs, and how the ranks ended."""

    died_after_reading: float | None = None  # seconds from the last use of the checkpoint to a rank's death
    exited_well_after: int | None = None  # if all ranks did: when they were signalled, in nanoseconds, or else 0
    linked_from_model: list[str] = field(default_factory=list)  # files that links in the model folder point to


@dataclass(frozen=True)
class UploadTimes:
    """When SageMaker's sync uploaded each of some files. Those that it has not yet uploaded are missing."""

    times: dict[str, float]
    is_synced: bool  # false if nothing syncs the folder


@dataclass(frozen=True)
class UploadedFile:
    """A file as the agent put it in the store."""

    key: str
    size: int
    fingerprint: int
    checksum: int


@dataclass(frozen=True)
class WaitForChange(Call[FolderSnapshot | None]):
    """Return a snapshot once its serial is above `after`, or None if nothing has changed for a while."""

    after: int


@dataclass(frozen=True)
class BackUp(Call[bool]):
    """Back up these files and drop all other backups but those in `retaining`. Returns whether all are backed up."""

    files: dict[str, SavedFile]
    retaining: list[str]  # by `SavedFile.backup_key`


@dataclass(frozen=True)
class BackUpInSyncedFolder(Call[bool]):
    """Do as `BackUp` does, but inside the checkpoint folder, so that SageMaker uploads the backups too."""

    files: dict[str, SavedFile]
    retaining: list[str]


@dataclass(frozen=True)
class Prune(Call[None]):
    """Delete these files and folders, as the script has done on another node."""

    names: list[str]


@dataclass(frozen=True)
class WriteState(Call[bool]):
    """Write `state.json`. Returns False if it is too soon, as the script has saved nothing yet."""

    state: CheckpointState
    forget_trained: bool = False  # also drop the results that were saved for `finalize`


@dataclass(frozen=True)
class GetUploadTimes(Call[UploadTimes]):
    """Tell when SageMaker's sync uploaded these files."""

    names: list[str]


@dataclass(frozen=True)
class UploadAgain(Call[None]):
    """Touch these files, so that SageMaker's sync uploads them once more."""

    names: list[str]


@dataclass(frozen=True)
class WaitForSync(Call[bool]):
    """Wait until SageMaker's sync has uploaded everything, or time is up. Returns whether anything syncs the folder."""


@dataclass(frozen=True)
class UploadFiles(Call[dict[str, UploadedFile]]):
    """Upload these files of manifest `number` to the store. Returns those that did not change meanwhile."""

    number: int
    files: dict[str, SavedFile]


@dataclass(frozen=True)
class PublishManifest(Call[None]):
    """Put the state and any new manifest in the store, and then delete the checkpoints beyond `keep`."""

    manifest: Manifest | None


@dataclass(frozen=True)
class DownloadEarlier(Call[Manifest | None]):
    """Download the stored checkpoint before this save into the backups, and return its manifest."""

    save: int
