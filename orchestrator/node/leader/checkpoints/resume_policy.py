"""Decides what the next attempt resumes from, and judges whether the last one made progress."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.contract.checkpoints import Manifest
from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import RankState, blame_nodes
from orchestrator.diagnosis.restarts import NOTHING_TO_RESUME_FROM, CheckpointProgress
from orchestrator.node.checkpoints.filenames import is_sidecar, resume_match, series_of, step_of
from orchestrator.node.failure import JobFailure
from orchestrator.node.leader.checkpoints.announcer import describe
from orchestrator.node.leader.checkpoints.manager import CheckpointManager
from orchestrator.node.leader.checkpoints.resume_point import ResumePoint, identity
from orchestrator.node.log.console import Console

_LOADING = re.compile(r"\b_?load(?:_state_dict|_state|_file|_checkpoint|_from_checkpoint)?$")
_AT_ONCE, _LONGEST_LOAD = 0.25, 30.0  # seconds from the last use of a checkpoint file to the death of a rank


class ResumePolicy:
    """Chooses each attempt's checkpoint, and remembers what earlier attempts began with."""

    def __init__(self, checkpoints: CheckpointManager, pattern: str | None, console: Console) -> None:
        self.choice = ResumePoint()
        self._checkpoints = checkpoints
        self._pattern = pattern
        self._console = console
        self._resumed = ResumePoint()  # by the attempt that ran last
        self._seen: set[str] = set()  # the `identity` of each checkpoint that an attempt began with
        self._began_with_checkpoint = False  # with one that is not known to be half uploaded
        self._steps: set[str] = set()  # the numbered checkpoints that existed when an attempt began
        self._not_loaded: Manifest | None = None  # what failed to load, while the one before it is tried

    async def choose_first(self) -> None:
        """Choose for a container's first attempt. Raises JobFailure if there are checkpoints and all are damaged."""
        checkpoints = self._checkpoints
        await checkpoints.refresh_listings()
        self.choice = checkpoints.choose()
        if self.choice.manifest.name:
            self._began_with_checkpoint = checkpoints.state.uploaded
            return
        if self._damaged() and checkpoints.state.uploaded:
            raise JobFailure(self._all_damaged(), NOTHING_TO_RESUME_FROM)
        if names := [commit.name for commit in checkpoints.history if commit.name] or checkpoints.state.order:
            summary = f"{names[-1]} was saved, but no complete checkpoint reached S3, so TRAINING STARTS FROM NOTHING"
            advice = "Keep two checkpoints, or set `checkpoints: {sync: agent}`."
            self._console.warn(blame_nodes("checkpoint-damaged", [], summary, advice=advice))

    async def restore(self) -> None:
        """Put the choice in place on every node, and report what is skipped or doubtful."""
        self._resumed = chosen = self.choice
        if chosen.skipped:
            self._console.info(f"skipping {name_some(self._checkpoint_paths(chosen.skipped))}")
        commits = [commit for commit in self._checkpoints.history if commit.name and commit.time]
        if commits and chosen.manifest.name and not chosen.manifest.time:
            summary = f"no committed checkpoint is complete, so {describe(chosen.manifest)} is taken as it is"
            advice = "Its files may be from different saves. Keep two checkpoints, or set `checkpoints: {sync: agent}`."
            self._console.warn(blame_nodes("checkpoint-damaged", [], summary, advice=advice))
        self._seen.add(identity(chosen.manifest))
        await self._checkpoints.restore(chosen)
        self._steps |= {commit.name for commit in self._checkpoints.history if step_of(f"{commit.name}/", None)}

    async def choose_next(self) -> CheckpointProgress:
        """Choose after an attempt has failed, and return what progress that attempt made."""
        checkpoints, resumed = self._checkpoints, self._resumed.manifest
        await checkpoints.refresh_listings()
        self.choice = checkpoints.choose()
        chosen = self.choice.manifest
        is_new = bool(chosen.name) and identity(chosen) not in self._seen
        # The folder may have held only a script's settings, which it has no reason to read.
        is_alike = self._pattern or set(map(series_of, chosen.own_files)) & set(map(series_of, resumed.own_files))
        is_ignored = checkpoints.read is False and is_new and bool(is_alike)
        is_repeated_step = chosen.name in self._steps and len(self._steps) > 1
        if is_new or not resumed.name:
            self._not_loaded = None
        elif self._not_loaded:  # the one before did no better
            checkpoints.prefer(self._not_loaded)
            self.choice = checkpoints.choose()
        return CheckpointProgress(
            is_new and not is_ignored and not is_repeated_step, bool(chosen.name), is_ignored, bool(checkpoints.read)
        )

    async def fall_back(self, verdict: Verdict, ranks: Sequence[RankState]) -> str:
        """Choose the checkpoint before, once, if the attempt died while loading its own. Returns the reason, or ""."""
        failed, checkpoints = self._resumed, self._checkpoints
        if self._not_loaded or not failed.manifest.name or identity(self.choice.manifest) != identity(failed.manifest):
            return ""
        culprits = [state for state in ranks if state.rank in verdict.ranks]
        in_a_load = any(_LOADING.search(frame) for state in culprits for frame in state.stack)
        is_named = any(f"/{failed.manifest.name}" in state.error for state in culprits)
        if not is_named and checkpoints.died_after_reading > (_LONGEST_LOAD if in_a_load else _AT_ONCE):
            return ""
        before = await checkpoints.choose_before(failed)
        was_never_complete = not failed.manifest.time and not self._began_with_checkpoint
        if not before.manifest.name and not was_never_complete:
            return ""
        self.choice, self._not_loaded = before, failed.manifest
        earlier = describe(before.manifest) if before.manifest.name != failed.manifest.name else "the save before"
        return f"the attempt died while loading {describe(failed.manifest)}, so {earlier or 'a new start'} is tried"

    def loss(self, after: Verdict) -> Verdict | None:
        """Return a verdict if there have been commits, and none is left."""
        had_one = self._began_with_checkpoint or any(
            commit.name and commit.time for commit in self._checkpoints.history
        )
        if had_one and not self.choice.manifest.name:
            lost = self._all_damaged()
            lost = replace(lost, summary=f"{after.summary}; after that, {lost.summary}", evidence=after.evidence)
            return replace(lost, ranks=after.ranks, nodes=after.nodes)
        return None

    def _damaged(self) -> list[str]:
        """Return the skipped checkpoints that the script could have resumed from."""
        names = self.choice.skipped
        if self._pattern:
            return self._checkpoint_paths([name for name in names if resume_match(name, self._pattern)])
        return self._checkpoint_paths([name for name in names if not is_sidecar(name)])

    def _all_damaged(self) -> Verdict:
        names = self._damaged() or [commit.name for commit in self._checkpoints.history if commit.name]
        return blame_nodes("checkpoint-damaged", [], f"no checkpoint is complete: {name_some(names)}")

    def _checkpoint_paths(self, names: Sequence[str]) -> list[str]:
        """Return the checkpoints that these files belong to."""
        steps = ((name, step_of(name, self._pattern)) for name in names)
        return sorted({step.path if step else resume_match(name, self._pattern) or name for name, step in steps})
