"""Gives a run that has not started a copy of another run's checkpoints, in the form that its own sync reads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.backends.base import FINAL_STATES, CheckpointStore
from orchestrator.contract.checkpoints import (
    RESULTS_FOLDER,
    STATE_KEY,
    STATE_VERSION,
    UPLOAD_FOLDER,
    Manifest,
    may_hold_checkpoint,
)
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.plan import Plan
from orchestrator.contract.progress import Progress
from orchestrator.contract.resume import candidate_of
from orchestrator.runs.checkpoints.stored import (
    CompleteCommit,
    StoreContents,
    commits_saves,
    holds,
    none_is_complete,
    take_newest,
)
from orchestrator.runs.jobs import RunJobs


@dataclass(frozen=True)
class CheckpointSource:
    """The run whose checkpoints a new run starts from."""

    name: str
    contents: StoreContents
    running: bool
    trains_again: bool  # else a run that failed in `finalize` goes on there

    @classmethod
    def of(cls, jobs: RunJobs, *, trains_again: bool) -> "CheckpointSource":
        """Read the run's store. Raise UsageError if it has nothing to start from."""
        running = jobs.describe().state not in FINAL_STATES
        if not (store := jobs.checkpoint_store()):
            raise UsageError(f"{jobs.run_name} left no checkpoint, as it did not sync them; submit its job with a sync")
        origin = cls(jobs.run_name, StoreContents.of(store), running, trains_again)
        contents = origin.contents
        if running and not contents.commits and (not contents.plain_files or commits_saves(jobs)):
            raise UsageError(
                f"{jobs.run_name} has no committed checkpoint in its store yet; try again after its next save"
            )
        has_files = not contents.is_uploaded and may_hold_checkpoint(origin._mirrored(contents))
        if not (contents.commits or has_files or origin._state(contents).get("trained")):
            raise UsageError(
                f"{jobs.run_name} left no checkpoint, so it would start from nothing; submit its job again, "
                "with a script that saves in ${checkpoint_dir}"
            )
        return origin

    def review(self, plan: Plan) -> list[str]:
        """Return warnings, and raise UsageError for a job that cannot be given checkpoints."""
        if plan.checkpoint_sync == "off":
            raise UsageError(
                f"checkpoints.sync is off, so the checkpoints of {self.name} could not reach the nodes; "
                "pass --set checkpoints.sync=agent or --set checkpoints.sync=sagemaker"
            )
        names = [*self.contents.plain_files, *(name for commit in self.contents.commits for name in commit.files)]
        if (pattern := plan.resume_from) and not any(candidate_of(name, pattern) for name in names):
            unless = "" if self.trains_again else "unless training was done, "
            return [f"No checkpoint matches {pattern}, so {unless}this run starts from nothing."]
        return []

    def copy_to(self, target: CheckpointStore, plan: Plan, progress: Progress) -> None:
        """Fill the new run's store."""
        contents = StoreContents.of(self.contents.store)
        # A folder that has stopped changing is copied as it is, since a node may take a save that came after the last
        # commit, and the script may want its older checkpoints.
        if contents.commits and (self.running or contents.is_uploaded):
            if not take_newest(
                contents.store, partial(self._copy_commit, target, plan, progress), running=self.running
            ):
                raise none_is_complete(self.name, contents.store, running=self.running)
            return
        keys = self._results(contents) if contents.is_uploaded else self._mirrored(contents)
        try:
            _fill(target, contents, keys, progress)
        except FileNotFoundError as error:
            raise OrchestratorError(f"the checkpoints of {self.name} changed during the copy; try again") from error
        if contents.state:
            _write(target, STATE_KEY, self._state(contents))

    def _copy_commit(
        self, target: CheckpointStore, plan: Plan, progress: Progress, contents: StoreContents, commit: CompleteCommit
    ) -> bool:
        """Copy one commit, and return False if the running job changed it meanwhile."""
        if contents.is_uploaded and plan.checkpoint_sync == "agent":
            self._copy_uploads(target, progress, contents, commit)
            return True
        _fill(target, contents, {**commit.keys, **self._results(contents)}, progress)
        files = {
            name: replace(file, key="", checksum=0)
            for name, file in commit.manifest.files.items()
            if name in commit.keys or file.link
        }
        if self.running:  # the job may have written over a file between the check and the copy
            sizes = target.sizes()
            saved = {name: files[name] for name in commit.keys if files[name].save}
            if not all(holds(target, name, sizes.get(name), file) for name, file in saved.items()):
                return False
        commits = [replace(commit.manifest, files=files).to_dict()]
        _write(target, STATE_KEY, {**self._state(contents), "version": STATE_VERSION, "commits": commits})
        return True

    def _copy_uploads(
        self, target: CheckpointStore, progress: Progress, contents: StoreContents, newest: CompleteCommit
    ) -> None:
        """Copy the agent's uploads of a commit, and of the one before in case it does not load.

        The one before is left out for a running job, which is about to prune it.
        """
        older = [] if self.running else [one for one in contents.commits if _precedes(one, newest.manifest)]
        before = next(replace(contents, commits=older).complete_commits(), None)
        commits = [before, newest] if before else [newest]
        keys = {key: key for commit in commits for key in commit.keys.values()}
        _fill(target, contents, keys | self._results(contents), progress)
        if contents.state:
            _write(target, STATE_KEY, self._state(contents))
        for commit in commits:  # last, as a checkpoint exists once its manifest does
            files = {name: file for name, file in commit.manifest.files.items() if name in commit.keys or file.link}
            _write(target, commit.manifest.key, replace(commit.manifest, files=files).to_dict())

    def _mirrored(self, contents: StoreContents) -> dict[str, str]:
        """Return the keys that copy the checkpoint folder as it is."""
        left_out = (f"{RESULTS_FOLDER}/", f"{UPLOAD_FOLDER}/")
        keys = {key: key for key in contents.sizes if key != STATE_KEY and not key.startswith(left_out)}
        return keys | self._results(contents)

    def _results(self, contents: StoreContents) -> dict[str, str]:
        """Return the keys of the model and output that were saved for `finalize`."""
        return {key: key for key in contents.sizes if key.startswith(f"{RESULTS_FOLDER}/") and not self.trains_again}

    def _state(self, contents: StoreContents) -> dict[str, Any]:
        return {**contents.state, "trained": None} if self.trains_again else contents.state


def _precedes(older: Manifest, newer: Manifest) -> bool:
    return older.number < newer.number and older.save != newer.save


def _fill(target: CheckpointStore, contents: StoreContents, keys: Mapping[str, str], progress: Progress) -> None:
    """Copy each key from its source in `keys`. Remove what an earlier try left, or the script might resume from it."""
    target.remove(target.sizes().keys() - keys.keys())
    total = sum(contents.sizes[key] for key in keys.values())
    target.copy(contents.store, keys, lambda done: progress("Copying checkpoints", min(done, total), total))


def _write(target: CheckpointStore, key: str, record: Mapping[str, Any]) -> None:
    target.write(key, json.dumps(record).encode())
