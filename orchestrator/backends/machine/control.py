"""A run's manifest in its first job's folder, and the calls that a decider makes on this machine."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.backends.base import Description, Tail
from orchestrator.backends.home import write_atomically
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.backends.machine.log import read_log
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.events import EVENT_PREFIX, Event

_NEWEST_EVENTS = Tail(100, lambda text: text.startswith(EVENT_PREFIX))


class MachineControl:
    """The `RunControl` of a run on this machine. `launch` checks and starts a job."""

    region: str | None = None

    def __init__(self, folder: RunFolder, launch: Callable[[dict[str, Any]], None]) -> None:
        self._folder = folder
        self._launch = launch

    def read(self) -> tuple[bytes, str] | None:
        try:
            contents = self._folder.manifest.read_bytes()
        except FileNotFoundError:
            return None
        return contents, hashlib.sha256(contents).hexdigest()

    def write(self, contents: bytes, version: str | None) -> bool:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        with self._folder.manifest.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A folder without a job is what a submit left when it was killed, and its name is free.
            found = self.read() if version or RunFolder.find(self._folder.name) else None
            if (found and found[1]) != version:
                return False
            write_atomically(self._folder.manifest, contents)
        return True

    def remove(self) -> None:
        self._folder.manifest.unlink(missing_ok=True)

    def mark_done(self) -> None:
        """Do nothing, as no timer lists this machine's runs."""

    def create_job(self, request: dict[str, Any]) -> None:
        self._launch(request)

    def stop_waiting_job(self, job: str) -> None:
        RunFolder.named(job).order("stop", grace=0)

    def release_pool(self, job: str) -> None:
        """Do nothing, as every job here gets fresh nodes."""

    def events(self, job: Description, kinds: Sequence[str], start: float, end: float) -> list[Event]:
        folder = RunFolder.named(job.name)
        lines = [line for kind in kinds for line in read_log(folder, None, False, [f'"kind":"{kind}"'], _NEWEST_EVENTS)]
        events = (Event.from_line(text) for text in dict.fromkeys(line.text for line in lines if line))
        return [event for event in events if event and event.kind in kinds and start <= event.time <= end]

    def secret(self, name: str, reference: str) -> str:
        if name not in os.environ:
            raise OrchestratorError(f"{name} is not set; export it")
        return os.environ[name]

    def publish(self, topic: str, subject: str, text: str) -> None:
        raise OrchestratorError("a run on this machine does not use AWS")
