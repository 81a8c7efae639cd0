"""Lists runs. The jobs of a run that has a manifest make one entry."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from orchestrator.backends.base import Backend, Description
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, may_be_later_job, run_of, variable_of

_THREADS = 8
_PAGE = 100


@dataclass(frozen=True)
class RunFilter:
    """Which runs to list."""

    name: str = "*"  # a glob
    states: Collection[str] = ()
    since: float = 0  # of their creation

    def accepts(self, run: Description) -> bool:
        is_in_state = not self.states or run.state in self.states
        return is_in_state and run.created >= self.since and fnmatchcase(run.name, self.name)

    @property
    def in_every_name(self) -> str:
        """The longest text that each matching name must hold."""
        texts: list[str] = re.findall(r"[A-Za-z0-9-]{0,63}", re.sub(r"\[.*\]", "*", self.name))
        return max(texts, key=len)


def list_runs(on: str, backend: Backend, limit: int, wanted: RunFilter) -> list[Description]:
    """List a backend's runs, newest first, with their requests where those are known."""
    jobs, listing = backend.runs(wanted.since, wanted.in_every_name), _Listing(on, backend, wanted)
    while True:
        page = list(islice(jobs, _PAGE))
        # A run's manifest changes when it gets a job, so an older manifest is that of an older run.
        known_since = page[-1].created if len(page) == _PAGE else wanted.since
        listing.add(page, known_since)
        found = sorted(filter(wanted.accepts, listing.runs.values()), key=lambda run: run.created, reverse=True)[:limit]
        if known_since <= wanted.since or (len(found) == limit and all(run.created >= known_since for run in found)):
            break
    details = backend.prefetch([run.name for run in found if not run.request])
    return [replace(run, request=details[run.name].request) if run.name in details else run for run in found]


class _Listing:
    """The runs of the jobs that were listed so far."""

    def __init__(self, on: str, backend: Backend, wanted: RunFilter) -> None:
        self.runs: dict[str, Description] = {}
        self._on, self._backend = on, backend
        self._unread = {one: time for one, time in backend.manifests().items() if fnmatchcase(run_of(one), wanted.name)}
        self._merged: set[str] = set()  # the names of runs with a manifest, and of their jobs

    def add(self, jobs: list[Description], known_since: float) -> None:
        self.runs |= {job.name: job for job in jobs if job.name not in self._merged}
        due = [location for location, changed in self._unread.items() if changed >= int(known_since)]
        for location in due:
            del self._unread[location]
        self._merge([location for location in due if not self._is_completed(run_of(location))])
        for name in (job.name for job in jobs if may_be_later_job(job.name)):  # of runs in other buckets
            with suppress(OrchestratorError):
                if name not in self._merged:
                    self._merge(
                        list(filter(None, [variable_of(self._backend.describe(name).request, MANIFEST_VARIABLE)]))
                    )

    def _is_completed(self, run: str) -> bool:
        """Return whether the run's first job completed, in which case its manifest has no more to tell."""
        return run in self.runs and self.runs[run].state == "completed"

    def _merge(self, locations: list[str]) -> None:
        """Put each of these runs in the place of its jobs."""
        with ThreadPoolExecutor(_THREADS) as pool:
            for run, jobs in filter(None, pool.map(partial(_summary, self._on, self._backend), locations)):
                for job in jobs:
                    self.runs.pop(job, None)
                self.runs.setdefault(run.name, run)
                self._merged.update(jobs)


def _summary(on: str, backend: Backend, location: str) -> tuple[Description, list[str]] | None:
    from orchestrator.runs.relaunch.jobs import ManifestJobs  # most runs have no manifest, and need not wait for this

    with suppress(OrchestratorError):  # its jobs are then listed one by one
        return ManifestJobs(location, on, backend).summarise()
    return None
