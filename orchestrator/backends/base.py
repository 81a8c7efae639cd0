"""The protocol that every backend speaks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Protocol

from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress

if TYPE_CHECKING:
    from orchestrator.job.request.submission import Submission, Target
    from orchestrator.job.spec.model import Job

State = Literal["pending", "running", "completed", "failed", "stopped"]
FINAL_STATES = ("completed", "failed", "stopped")
OUTAGE_SECONDS = 900.0  # how long whoever waits for a run goes on trying to reach its backend


class LogDeniedError(OrchestratorError):
    """The caller may not read the run's log, though the run itself may be well."""


@dataclass(frozen=True)
class Phase:
    """One of SageMaker's secondary statuses: Starting, Downloading, Training, Interrupted, Uploading and so on."""

    name: str
    start: float  # seconds since the epoch
    message: str = ""


@dataclass(frozen=True)
class Description:
    """What the backend itself knows of a run. A listing fills only the fields that have no default."""

    name: str
    state: State
    created: float
    ended: float | None = None
    phases: list[Phase] = field(default_factory=list)
    nodes: int = 0
    instance: str | None = None
    failure_reason: str | None = None
    stop_reason: str | None = None  # user, max_runtime or max_wait
    billable_seconds: float | None = None  # per instance
    training_seconds: float | None = None
    request: dict[str, Any] = field(default_factory=dict)  # as much of it as the backend gives back
    warnings: list[str] = field(default_factory=list)
    checkpoint_location: str | None = None  # an S3 prefix or a folder; None if checkpoints stay on the nodes


@dataclass(frozen=True)
class LogLine:
    node: str
    time: float
    text: str  # an event or tagged text, with CloudWatch's escapes undone and no control sequences


@dataclass(frozen=True)
class Tail:
    """The newest lines of a log, of those whose text `shows` accepts."""

    count: int
    shows: Callable[[str], bool]
    without: str = ""  # a backend may leave out the lines that hold this text


@dataclass(frozen=True)
class Review:
    """The outcome of the checks that come before any money is spent."""

    warnings: list[str] = field(default_factory=list)
    dollars_per_hour: float | None = None  # on demand, for all nodes


class CheckpointStore(Protocol):
    """A run's checkpoint prefix. Reading or copying an object that is gone raises FileNotFoundError."""

    location: str  # ends in a slash

    def sizes(self) -> dict[str, int]:
        """Of every object but SageMaker's markers, by its key below the prefix."""

    def open(self, key: str, on_read: Callable[[int], None] = ...) -> IO[bytes]:
        """A slow store tells `on_read` how many bytes it has given so far."""

    def fingerprint(self, key: str, size: int) -> int:
        """That of `contract.checkpoints`, for an object of this size."""

    def copy(self, source: "CheckpointStore", keys: Mapping[str, str], on_bytes: Callable[[int], None]) -> None:
        """From a store of the same backend. `keys` maps each key here to the key there."""

    def write(self, key: str, contents: bytes) -> None: ...

    def remove(self, keys: Iterable[str]) -> None: ...


class Backend(Protocol):
    """A method that takes a name raises NoSuchRunError for one that it does not know."""

    def resolve(self, job: "Job", *, dry_run: bool, progress: Progress) -> "Target":
        """Also builds the job's image, where it has a Dockerfile. A dry run changes nothing."""

    def review(self, submission: "Submission") -> Review:
        """Raises OrchestratorError for what is sure to fail."""

    def stage(self, submission: "Submission", progress: Progress) -> None: ...

    def start(self, submission: "Submission", *, detach: bool) -> None:
        """Makes exactly one run. Unless detached, a run on this machine ends when the calling process does."""

    def describe(self, name: str) -> Description: ...

    def runs(self, limit: int) -> list[Description]:
        """Newest first."""

    def logs(
        self,
        name: str,
        *,
        node: str | None = None,
        follow: bool = False,
        containing: Sequence[str] = (),
        tail: Tail | None = None,
    ) -> Iterator[LogLine | None]:
        """Each line once, in order per node. Following ends with the run, and yields None whenever it has caught up.

        With `containing`, a backend may leave out the lines that hold none of these texts. With `tail`, it may leave
        out those before the tail.
        """

    def stop(self, name: str) -> None:
        """Returns at once, and does nothing to a run that has ended."""

    def download(self, name: str, folder: Path, progress: Progress) -> list[str]:
        """Fills `model/` and `output/`. Returns notes for the user, such as why there is no model."""

    def hourly_price(self, description: Description) -> float | None:
        """On-demand dollars for all of the run's nodes, where known."""

    def read_staged(self, name: str, channel: str, file: str) -> bytes:
        """A small file that was uploaded for a run."""

    def checkpoints(self, name: str) -> dict[str, float]:
        """When each file reached the run's checkpoint store, by its name below the prefix."""

    def checkpoint_store(self, name: str) -> CheckpointStore | None:
        """None for a run whose checkpoints stay on its nodes."""

    def new_checkpoint_store(self, submission: "Submission") -> AbstractContextManager[CheckpointStore]:
        """The empty store of a run that has not started, to be filled."""
