"""The values that pass between a backend and the request builder: a Target goes in, and a Submission comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.contract.checkpoints import STORE_VARIABLE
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


@dataclass(frozen=True)
class Upload:
    """The contents of one channel, which must be at `uri` before the job starts."""

    channel: str
    uri: str  # an S3 prefix that ends in a slash and holds a hash of the contents
    files: dict[str, Path | bytes]  # by their name below the prefix


@dataclass(frozen=True)
class Submission:
    """All that a backend needs to start a run: the request, the plan and the files to upload first."""

    request: dict[str, Any]  # CreateTrainingJob's parameters
    plan: Plan
    uploads: list[Upload]
    warnings: list[str] = field(default_factory=list)
    resumes: str | None = None  # the name of the run that this one continues

    @property
    def name(self) -> str:
        return str(self.request["TrainingJobName"])


def checkpoint_prefix(request: Mapping[str, Any]) -> str | None:
    """Return the S3 prefix of a request's checkpoints, ending in a slash, or None if they stay on the nodes."""
    uri = request.get("CheckpointConfig", {}).get("S3Uri") or request.get("Environment", {}).get(STORE_VARIABLE)
    return f"{uri.rstrip('/')}/" if uri else None
