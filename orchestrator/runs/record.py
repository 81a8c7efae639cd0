"""What a run was: its command, hyperparameters, tags and git commit, from the job that was stored with it."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.base import Backend
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import JOB_FILE, PLAN_CHANNEL
from orchestrator.contract.relaunch import SWEEP_TAG
from orchestrator.contract.verdict import shorten

_STEPS = ("prepare", "train", "finalize", "resume.args")


@dataclass(frozen=True)
class RunRecord:
    """What was submitted. For another tool's job, only the hyperparameters are known."""

    command: str | None = None  # `train`, with its placeholders unfilled
    hyperparameters: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    commit: str | None = None
    is_dirty: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # all that can tell two runs apart, by key as for `--set`

    def to_dict(self) -> dict[str, Any]:
        facts = {"command": self.command, "hyperparameters": self.hyperparameters, "tags": self.tags}
        return {**facts, "commit": self.commit, "dirty": self.is_dirty}


def read_record(backend: Backend, request: Mapping[str, Any]) -> RunRecord:
    hyperparameters = dict(request.get("HyperParameters", {}))
    try:
        stored = json.loads(backend.read_staged(request, PLAN_CHANNEL, JOB_FILE))
        job, commit = stored["job"], stored.get("commit") or {}
        settings = dict(_flattened(job))
        command, tags = settings["train"], dict(job.get("tags", {}))
    except (OrchestratorError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return RunRecord(None, hyperparameters, settings=dict(_flattened({"hyperparameters": hyperparameters})))
    for key in ("name", "source", f"tags.{SWEEP_TAG}"):  # these tell where it came from, and not what it does
        settings.pop(key, None)
    if commit:
        settings["commit"] = commit["hash"][:12] + "-dirty" * commit["is_dirty"]
    return RunRecord(command, hyperparameters, tags, commit.get("hash"), commit.get("is_dirty", False), settings)


def differing_keys(settings: Iterable[Mapping[str, Any]], *, absence_counts: bool = True) -> list[str]:
    """Return the keys whose value is not the same in all, in the order of their first appearance."""
    values: dict[str, list[str]] = {}
    count = 0
    for one in settings:
        count += 1
        for key, value in one.items():
            values.setdefault(key, []).append(repr(value))
    return [key for key, each in values.items() if len(set(each)) > 1 or (absence_counts and len(each) < count)]


def setting_text(value: Any) -> str:
    """Return a setting's value for a table."""
    return "-" if value is None else shorten(value if isinstance(value, str) else json.dumps(value), 80)


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif prefix + name in _STEPS:
            yield (
                prefix + name,
                " ".join(word if re.fullmatch(r"""[^\s"'\\]+""", word) else shlex.quote(word) for word in value),
            )
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            yield prefix + name, ", ".join(value)
        elif value is not None:
            yield prefix + name, value
