"""Reads and changes a run's manifest, which any number of deciders may be changing too."""

from collections.abc import Callable
from typing import NamedTuple

from orchestrator.backends.base import RunControl
from orchestrator.contract.errors import OrchestratorError
from orchestrator.runs.relaunch.manifest import RunManifest

_TRIES = 20


class NoManifestError(OrchestratorError):
    """The run's manifest was never written, or has been deleted."""


class StoredManifest(NamedTuple):
    """A manifest as it was read, with the version that a write must name."""

    manifest: RunManifest
    version: str


def read_manifest(control: RunControl) -> StoredManifest:
    if not (found := control.read()):
        raise NoManifestError("the run's manifest is missing")
    return StoredManifest(RunManifest.from_json(found[0]), found[1])


def update_manifest(control: RunControl, change: Callable[[RunManifest], RunManifest]) -> RunManifest:
    """Apply a change to the current manifest, and again if another write comes between."""
    for _ in range(_TRIES):
        manifest, version = read_manifest(control)
        if (changed := change(manifest)) == manifest or control.write(changed.to_json(), version):
            return changed
    raise OrchestratorError("the run's manifest keeps changing; try again")
