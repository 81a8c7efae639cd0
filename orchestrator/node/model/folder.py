"""One node's model folder, from the first attempt to the end of the job, and the warnings about it."""

import errno
import re
import shutil
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.names import name_some
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.node.checkpoints.filenames import is_log
from orchestrator.node.checkpoints.integrity import is_complete, stat_of
from orchestrator.node.config.node import NodeConfig
from orchestrator.node.failure import failure
from orchestrator.node.log.console import Console
from orchestrator.node.model.artifacts import CopyResult, copy_artifacts
from orchestrator.node.model.earlier import EarlierModels, RestoreResult
from orchestrator.node.model.watch import FolderWatch
from orchestrator.node.system.files import free_name, list_files, move_files, remove_empty_folders, replace_link

_MAX_LISTED = 20_000  # names in one message
_CHECKPOINT = re.compile(r"(?:^|/)((?:checkpoint|ckpt|epoch|(?:global_)?step)[-_=]?\d+)/")
_RESTORE_ADVICE = (
    "Check the model: files from different attempts may not belong together. To be sure of it, save the best one "
    "among the checkpoints and name it under `artifacts`."
)


@dataclass(frozen=True)
class ModelListing:
    """What a node tells the leader about its model folder."""

    files: list[str] | None = None  # None if they are too many to list, or the node did not answer
    truncated: list[str] = field(default_factory=list)  # as their own format proves
    doubtful: list[str] = field(default_factory=list)  # empty, or open when their writer was killed


@dataclass(frozen=True)
class ModelShare:
    """Which of its model files a node leaves for SageMaker to upload. Those in neither list move to its output."""

    keep: list[str] | None = None  # None for all
    drop: list[str] = field(default_factory=list)  # which the leader has too


class ModelFolder:
    """Looks after this node's model folder.

    Each attempt starts with `begin_attempt`, and `stash` precedes a restart. `restore`, `collect` and `apply_share`
    end the job. The methods block, except `note_open_files`. A cancelled order may still be in one, hence the lock.
    """

    def __init__(self, config: NodeConfig, console: Console) -> None:
        self.has_trained = False
        self._config = config
        self._layout = config.layout
        self._model = config.layout.model
        self._host = config.topology.host
        self._console = console
        self._guard = config.plan.checkpoint_guard
        self._earlier = EarlierModels(config.layout, self._is_partial)
        self._watch = FolderWatch(self._model)
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def begin_attempt(self, number: int) -> None:
        with self._lock:
            self.has_trained = True
            self._earlier.begin_attempt(number)
            if self._guard:
                self._watch.start()

    def note_open_files(self) -> None:
        """Note which files are open for writing. Call it just before a signal that may kill their writers."""
        if self._guard:
            self._watch.poll(before_a_signal=True)

    def stash(self) -> None:
        """Move a failed attempt's files to the output, so that the next finds the folder as `prepare` left it."""
        with self._lock:
            self._watch.stop()
            self._warn_of_checkpoints()
            self._earlier.stash()

    def listing(self) -> ModelListing:
        with self._lock:
            complete = {name: self._is_complete(name) for name in list_files(self._model)}
            truncated = [name for name in complete if complete[name] is False]
            doubtful = [name for name in complete if complete[name] is None and self._is_doubtful(name)]
            files = list(complete) if len(complete) <= _MAX_LISTED else None
            return ModelListing(files, truncated[:_MAX_LISTED], doubtful[:_MAX_LISTED])

    def restore(self, finished: bool) -> None:
        """Restore the stashed files that the model lacks, and warn of them. Call it once no attempt will follow."""
        with self._lock:
            self._watch.stop()
            self._warn_of_restore(self._earlier.restore(finished, self._watch.names))

    def collect(self, strict: bool) -> ModelListing:
        """Complete the model: restore stashed files, replace links with copies, and on the leader copy the artifacts.

        Raises JobFailure only after copying all that it can. With `strict`, a missing artifact is a failure too.
        """
        with self._lock:
            topology, plan = self._config.topology, self._config.plan
            self.restore(finished=strict)
            if not topology.is_leader and (plan.model_from != "all" or not topology.publishes):
                return self.listing()
            self._warn_of_checkpoints()
            errors = self._replace_links()
            patterns, values = plan.artifacts if topology.is_leader else [], self._config.placeholders()
            copied = copy_artifacts(patterns, values, self._config.folder, self._model)
            self._warn_of_artifacts(copied)
            if errors := errors | copied.errors:
                error = next(iter(errors.values()))
                cause = "disk-full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "model-incomplete"
                what = f"{name_some(errors)} could not be copied into the model: {error}"
                raise failure(cause, self._host, what, "" if cause == "disk-full" else "Make it readable to the job.")
            if copied.missing and strict:
                raise failure("artifact-missing", self._host, f"nothing matches the artifact {copied.missing[0]}")
            if copied.missing and self.has_trained:
                self._console.info(f"the job ends early, and nothing matches the artifact {name_some(copied.missing)}")
            return self.listing()

    def apply_share(self, keep: Collection[str] | None, drop: Collection[str]) -> Path:
        """Leave `keep` in the model (None for all), delete `drop`, and move the rest to the output.

        Returns the node's own folder in the output.
        """
        with self._lock:
            if keep is None:  # a node that has lost its leader had no order for these
                self.restore(finished=False)
                self._replace_links()
            names = set(list_files(self._model))
            for name in names & set(drop):
                (self._model / name).unlink()
            if keep is not None:
                move_files(names - set(drop) - set(keep), self._model, free_name(self._layout.output / "model"))
            if keep is not None or drop:
                remove_empty_folders(self._model)
            return self._gather_output()

    def _is_complete(self, name: str) -> bool | None:
        """Whether a file is complete by its own format, or None if that cannot be told."""
        path = self._model / name
        try:
            return is_complete(path) if self._guard and path.is_file() and not path.is_symlink() else None
        except OSError:
            return None

    def _is_partial(self, name: str) -> bool:
        """Whether a file is truncated or, if its format cannot tell, was open when its writer died and is no log."""
        complete = self._is_complete(name)
        if complete is None:
            return self._watch.was_open(name) and not is_log(name)
        return not complete

    def _is_doubtful(self, name: str) -> bool:
        stat = stat_of(self._model / name)  # a server from `prepare` may have removed it by now
        empty = stat is not None and stat.size == 0
        return self._guard and not is_log(name) and (empty or self._watch.was_open(name))

    def _replace_links(self) -> dict[str, OSError]:
        """Replace each link with a copy of its target, and return the errors by path."""
        left_out, errors = [], {}
        for path in (self._model / name for name in list_files(self._model)):
            try:
                left_out += replace_link(path) if path.is_symlink() else []
            except OSError as error:
                errors[str(path)] = error
        self._warn_of_left_out(left_out)
        return errors

    def _gather_output(self) -> Path:
        """Move the output under the node's name, so that the merged archive has no clashes."""
        output = self._layout.output
        own = output / self._host
        if own.is_symlink() or own.is_file():
            own.rename(free_name(own.with_name(f"{self._host}.file")))
        own.mkdir(parents=True, exist_ok=True)
        for entry in list(output.iterdir()):
            if entry != own:
                shutil.move(entry, free_name(own / entry.name))
        return own

    def _warn_of_restore(self, result: RestoreResult) -> None:
        findings = {
            f"back in the model from attempt {attempt}": [
                name for name, origin in result.restored.items() if origin == attempt
            ]
            for attempt in sorted(set(result.restored.values()))
        }
        findings["left in the output, as they are truncated or were open at the kill"] = result.partial
        findings["left in the output, as the last attempt wrote and removed those names"] = result.removed
        findings["left in the output, as their place in the model is taken"] = result.blocked
        if parts := [f"{what}: {name_some(names)}" for what, names in findings.items() if names]:
            self._warn("model-incomplete", f"files from before a restart are {'; '.join(parts)}", _RESTORE_ADVICE)

    def _warn_of_artifacts(self, copied: CopyResult) -> None:
        self._warn_of_left_out(copied.left_out)
        if copied.renamed:
            summary = f"names in the model were taken, so {name_some(copied.renamed)}"
            self._warn("artifact-renamed", summary, evidence=copied.renamed[4:20])

    def _warn_of_left_out(self, reasons: list[str]) -> None:
        if reasons:
            advice = "Keep what a link points to until the job ends, or save a copy in place of the link."
            self._warn("model-incomplete", f"left out of the model: {name_some(reasons)}", advice)

    def _warn_of_checkpoints(self) -> None:
        folders = {found[1] for name in list_files(self._model) if (found := _CHECKPOINT.search(name))}
        if folders and self._config.topology.is_leader and "checkpoints-in-model" not in self._warned:
            self._warn("checkpoints-in-model", f"the model folder seems to hold checkpoints: {name_some(folders)}")

    def _warn(self, cause: str, summary: str, advice: str = "", evidence: Iterable[str] = ()) -> None:
        if summary not in self._warned:  # a job that fails during `collect` calls it once more
            self._warned |= {cause, summary}
            self._console.warn(blame_nodes(cause, [self._host], f"{self._host}: {summary}", evidence, advice))
