"""The values that pass between a backend and the request builder: a Target goes in, and a Submission comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.contract.checkpoints import STORE_VARIABLE
from orchestrator.contract.errors import RefusalKind
from orchestrator.contract.plan import Plan


@dataclass(frozen=True)
class Target:
    """The region, role, bucket, image and network that a backend resolves for a job. Local backends give stand-ins."""

    region: str
    role: str
    bucket: str
    image: str
    subnets: Sequence[str] = ()  # the stack's, for `vpc: true`
    security_groups: Sequence[str] = ()
    topic: str = ""  # the stack's, for `notify: sns`


@dataclass(frozen=True)
class Upload:
    """The contents of one channel, which must be at `uri` before the job starts."""

    channel: str
    uri: str  # an S3 prefix that ends in a slash and holds a hash of the contents
    files: dict[str, Path | bytes]  # by their name below the prefix


@dataclass(frozen=True)
class Choice:
    """One way to run a job: as its file says, or with the first entries of `relaunch.fallback` applied."""

    request: dict[str, Any]
    max_pending: float | None = None


@dataclass(frozen=True)
class SweepPlace:
    """A run's place in a sweep, whose runs start in the order of their numbers."""

    name: str
    number: int  # from 1
    parallel: int  # how many of the sweep's runs may go on at once


@dataclass(frozen=True)
class RunPolicy:
    """What a job file says about the run as a whole."""

    choices: list[Choice]  # the job's own comes first
    times: int = 0
    when: list[str] = field(default_factory=list)
    budget: float | None = None
    notify: list[str] = field(default_factory=list)
    secrets: dict[str, str] = field(default_factory=dict)  # the references of the webhooks' addresses, by name
    commits_saves: bool = True
    sweep: SweepPlace | None = None

    def waits_after(self, refusal: RefusalKind | None) -> bool:
        """Return whether the run goes on when its job is refused in this way."""
        if self.sweep and refusal == "quota-in-use":
            return True
        reason = {"quota-in-use": "quota", "quota-too-low": "quota", "capacity": "capacity"}.get(refusal or "")
        return self.times > 0 and reason in self.when and (refusal != "quota-too-low" or len(self.choices) > 1)


@dataclass(frozen=True)
class Submission:
    """All that a backend needs to start a run: the request, the plan and the files to upload first."""

    request: dict[str, Any]  # CreateTrainingJob's parameters
    plan: Plan
    uploads: list[Upload]
    warnings: list[str] = field(default_factory=list)
    resumes: str | None = None  # the name of the run that this one continues
    policy: RunPolicy | None = None  # None if the run is its one job and nothing more

    @property
    def name(self) -> str:
        return str(self.request["TrainingJobName"])


def checkpoint_prefix(request: Mapping[str, Any]) -> str | None:
    """Return the S3 prefix of a request's checkpoints, ending in a slash, or None if they stay on the nodes."""
    uri = request.get("CheckpointConfig", {}).get("S3Uri") or request.get("Environment", {}).get(STORE_VARIABLE)
    return f"{uri.rstrip('/')}/" if uri else None
