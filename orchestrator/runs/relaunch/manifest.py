"""The format of a run's manifest: what its job file allows, and what has happened so far. No I/O and no clock."""

import json
import uuid
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from orchestrator.backends.base import State
from orchestrator.contract.errors import OrchestratorError, RefusalKind
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, NONCE_VARIABLE, job_name, variable_of
from orchestrator.contract.verdict import Verdict
from orchestrator.job.request.submission import Choice, RunPolicy, SweepPlace

RUN_MANIFEST_VERSION = 1

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Ending:
    """How one job ended, and what it used."""

    state: State
    time: float
    reason: str | None = None  # a reason of `relaunch.when`, `user`, or a verdict's cause; None if it completed
    verdict: Verdict | None = None
    seconds: float = 0  # on its instances
    billed_seconds: float = 0  # fewer on spot
    dollars_per_hour: float | None = None
    pool_seconds: float = 0  # how long its warm pool may outlive it
    checkpoint: str = ""  # identifies the newest one in the store
    made_progress: bool = False  # that one is new, and the script did not ignore the one that it was given


@dataclass(frozen=True)
class Claim:
    """A decider's notice that it is about to create the next job. No other tries for a while."""

    time: float
    choice: int  # an index into the policy's choices
    limited_by_budget: bool = False


@dataclass(frozen=True)
class JobRecord:
    """A job that is known to have been created."""

    name: str
    claim: Claim
    timed_out: float | None = None  # when a decider last set out to stop it for `max_pending`
    ending: Ending | None = None


@dataclass(frozen=True)
class Refusal:
    """Why the next job could not be created, in a row of tries with one choice."""

    kind: RefusalKind
    text: str
    choice: int
    first: float
    last: float
    quota_since: float | None = None  # the first for want of quota or capacity, whatever came before or between


@dataclass(frozen=True)
class End:
    """The end of the run, both as a decision and as its record."""

    state: State
    time: float
    stop_reason: str | None = None
    verdict: Verdict | None = None
    explanation: str = ""  # why there is no further job, where a user might have expected one
    is_out_of_budget: bool = False


@dataclass(frozen=True)
class Notification:
    """A message for one target, which stays in the manifest until it is sent or too old."""

    target: str
    time: float
    subject: str
    text: str
    state: State
    verdict: Verdict | None = None
    tried: float | None = None  # when a decider last set out to send it
    tries: int = 0
    error: str = ""


@dataclass(frozen=True)
class RunManifest:
    """All that a decider knows of a run beyond its latest job's description. Times are seconds since the epoch."""

    run: str
    created: float
    policy: RunPolicy
    region: str | None = None
    prices: dict[str, float] = field(default_factory=dict)  # on demand, in dollars per hour for one instance
    jobs: list[JobRecord] = field(default_factory=list)
    claim: Claim | None = None
    refusal: Refusal | None = None
    stop_requested: float | None = None
    end: End | None = None
    outbox: list[Notification] = field(default_factory=list)
    undelivered: dict[str, str] = field(default_factory=dict)  # by target, why a message to it was given up
    alerted: float | None = None  # when a restart, a stall or a wait was last notified
    alerted_through: float = 0  # the time of the last event that those messages cover

    @property
    def nonce(self) -> str:
        return variable_of(self.policy.choices[0].request, NONCE_VARIABLE) or ""

    @property
    def next_name(self) -> str:
        return job_name(self.run, self.nonce, len(self.jobs) + 1)

    @property
    def last_ending(self) -> Ending | None:
        return self.jobs[-1].ending if self.jobs else None

    def location_of(self, run: str) -> str:
        """Return where the manifest of this or another run in the same bucket is."""
        own = variable_of(self.policy.choices[0].request, MANIFEST_VARIABLE) or ""
        return f"{own.rpartition('/')[0]}/{run}.json"

    def with_last_job(self, **changes: Any) -> "RunManifest":
        return replace(self, jobs=[*self.jobs[:-1], replace(self.jobs[-1], **changes)])

    def to_json(self) -> bytes:
        # With `write`, no two writes are equal, so a writer can tell its own, and an ETag never comes back.
        return json.dumps({"version": RUN_MANIFEST_VERSION, "write": uuid.uuid4().hex, **asdict(self)}).encode()

    @classmethod
    def from_json(cls, contents: bytes) -> "RunManifest":
        try:
            values = json.loads(contents)
            if values["version"] > RUN_MANIFEST_VERSION:
                raise OrchestratorError("the run was submitted by a later release; upgrade orchestrator")
            return _read(cls, values)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OrchestratorError(f"the run's manifest is damaged ({error})") from error


_TYPE_OF_FIELD: dict[str, Any] = {
    "policy": RunPolicy,
    "choices": Choice,
    "sweep": SweepPlace,
    "jobs": JobRecord,
    "claim": Claim,
    "ending": Ending,
    "refusal": Refusal,
    "end": End,
    "outbox": Notification,
    "verdict": Verdict,
}


def _read(kind: type[_Record], values: Any) -> _Record:
    known = {}
    for name in {one.name for one in fields(kind)} & values.keys():  # type: ignore[arg-type]
        value, inner = values[name], _TYPE_OF_FIELD.get(name)
        if inner and value is not None:
            value = [_read(inner, item) for item in value] if isinstance(value, list) else _read(inner, value)
        known[name] = value
    return kind(**known)
