"""Decides what goes into a manifest, and what is left out of it. No I/O.

A *manifest* is the record of one commit: the size, fingerprint and host of each file of the checkpoint, and of the
files beside it that a resumed job should also find. `contract/checkpoints.py` has its stored format.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from orchestrator.contract.checkpoints import WHOLE_FOLDER, Manifest, SavedFile
from orchestrator.contract.names import natural_key
from orchestrator.node.checkpoints.filenames import (
    is_informational,
    is_sidecar,
    is_within,
    resume_match,
    series_of,
    step_of,
)
from orchestrator.node.checkpoints.listing import Listings, merge
from orchestrator.node.leader.checkpoints.saves import Save

Files = Mapping[str, SavedFile]


class ManifestBuilder:
    """Builds the manifests of one job. Its `artifacts` are globs within the checkpoint folder."""

    def __init__(self, pattern: str | None, artifacts: Collection[str] = ()) -> None:
        """`artifacts` are globs within the checkpoint folder."""
        self.retained: set[str] = set()  # steps that the script has kept while it deleted a later one
        self._pattern = pattern
        self._artifacts = artifacts

    def is_checkpoint(self, names: Collection[str], previous: Manifest) -> bool:
        """Return whether a save of these files takes the place of the previous checkpoint, or only lies beside it."""
        has_data = not all(map(is_sidecar, previous.own_files))
        if self._pattern:
            names = [name for name in names if resume_match(name, self._pattern)]
        is_lesser = is_sidecar if has_data else is_informational
        return any(resume_match(name, self._pattern) == name or not is_lesser(name) for name in names)

    def next_manifest(
        self, previous: Manifest, save: Save, listings: Listings, gone_before: Collection[str]
    ) -> Manifest:
        """Return the manifest that commits this save. A deleted file stays until it is replaced, or was gone before."""
        number, present = previous.number + 1, {name for listing in listings.values() for name in listing.files}
        own = self._mark_optional_sidecars(save)
        is_new = not save.joins and self.is_checkpoint(own, previous)
        renewed = {self._series(name) for name in own if name not in save.counterparts}
        unchanged = {n: f for n, f in save.counterparts.items() if n not in own and self._series(n) not in renewed}
        unchanged = {name: file for name, file in unchanged.items() if name in present}
        joins = save.joins or (0 if is_new else next((file.save for file in unchanged.values()), 0))
        files = {name: file for name, file in previous.files.items() if file.save}
        # Each commit has two save numbers: the odd one is for earlier steps that were never committed.
        files |= {n: replace(c.info.saved_on(c.host), save=2 * number - 1) for n, c in save.earlier.items()}
        files |= {name: replace(file, save=joins or 2 * number) for name, file in (unchanged | own).items()}
        manifest = replace(previous, number=number, save=2 * number if is_new else previous.save, files=files)
        if is_new:
            saved, linked = set(map(series_of, own)), linked_from(manifest.own_files, files)
            versions = {file.backup_key for file in own.values()}  # of files that were renamed
            for name in files.keys() - present - linked.keys():
                if (
                    name in gone_before
                    or name in save.counterparts
                    or series_of(name) in saved
                    or files[name].backup_key in versions
                ):
                    del files[name]
        name = self.name_of(manifest.own_files) if manifest.save else ""
        return self.with_logs(replace(manifest, name=name, files=self.still_needed(files, listings)), listings)

    def still_needed(self, files: Files, listings: Listings) -> dict[str, SavedFile]:
        """Drop the older steps of each lineage, unless retained, or named by a link, a newer file or `artifacts`."""
        steps = {name: step for name in files if (step := step_of(name, self._pattern))}
        newest: dict[str, int] = {}
        for name, step in steps.items():
            newest[step.lineage] = max(files[name].save, newest.get(step.lineage, 0))
        older = {name for name, step in steps.items() if files[name].save < newest[step.lineage]}
        rest = {name: file for name, file in files.items() if name not in older}
        infos = (listing.files[name] for listing in listings.values() for name in rest.keys() & listing.files.keys())
        named = {path for info in infos for path in info.mentions} | linked_from(rest, files).keys() | self.retained
        return {n: f for n, f in files.items() if n in rest or is_within(n, named) or is_artifact(n, self._artifacts)}

    def with_logs(self, manifest: Manifest, listings: Listings) -> Manifest:
        """Return the manifest with the logs as they are now. Logs belong to no save."""
        files = {name: file for name, file in manifest.files.items() if file.save}
        steps = {step.path for name in files if (step := step_of(name, self._pattern))}
        for name, (host, info) in merge(listings).items():
            step = step_of(name, self._pattern)
            if info.is_log(name, self._pattern) and (not step or step.path in steps or step.path == name):
                files[name] = info.saved_on(host)
        return replace(manifest, files=files)

    def name_of(self, files: Files) -> str:
        """Return the newest match of `resume.from`, or else the one file or folder that has the weights."""
        data = [name for name in files if not is_sidecar(name) and not files[name].link] or list(files)
        if matches := [name for name in files if resume_match(name, self._pattern)]:
            matches = [name for name in matches if not is_sidecar(name)] or matches
            newest = max(matches, key=lambda name: (files[name].written, natural_key(name)))
            return resume_match(newest, self._pattern) or newest
        steps = {step.path for name in data if (step := step_of(name, self._pattern))}
        return os.path.commonpath(list(steps or data)) or WHOLE_FOLDER

    def _mark_optional_sidecars(self, save: Save) -> dict[str, SavedFile]:
        """Return the save's files, with the sidecars that were written before the weights marked optional.

        If such a file is part of every save, it will be there before the next weights too, so no commit need wait for
        it.
        """
        files = save.files
        began = min((file.written for name, file in files.items() if not is_sidecar(name)), default=None)
        for name, file in files.items():
            if is_sidecar(name) and resume_match(name, self._pattern) != name:
                as_before = bool(save.joins) or (name in save.counterparts and save.counterparts[name].optional)
                files[name] = replace(file, optional=as_before if began is None else file.written < began)
        return files

    def _series(self, name: str) -> str:
        step = step_of(name, self._pattern)
        return step.series if step else series_of(name)


def link_target(name: str, link: str) -> str:
    """Return the path within the checkpoint folder that the link `name` points to."""
    return os.path.normpath(os.path.join(os.path.dirname(name), link))


def linked_from(links: Files, files: Files) -> dict[str, SavedFile]:
    """Return those of `files` that these links lead to, also by way of other links."""
    found: dict[str, SavedFile] = {}
    while targets := {link_target(name, file.link) for name, file in links.items() if file.link}:
        links = {name: file for name, file in files.items() if name not in found and is_within(name, targets)}
        found |= links
    return found


def is_artifact(name: str, globs: Collection[str]) -> bool:
    """Return whether a glob may match this file, or a folder above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in globs)
