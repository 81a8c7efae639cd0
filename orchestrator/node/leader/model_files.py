"""The leader's decisions about the model, from each node's listing. The leader's own comes first."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.node.model.folder import ModelListing, ModelShare
from orchestrator.node.outcome import Outcome

Listings = Mapping[str, ModelListing]  # by host

_SAVE_BY_RENAME = "Use `orchestrator resume`. Have the script save under a temporary name, and then rename."
_SAVE_BEFORE_EXIT = "Save the model in the main code, not in an atexit hook, or name a checkpoint under `artifacts`."
_FINISH_THE_SAVE = (
    "Let the save finish before the script ends, or save under a temporary name and then rename. If the file is "
    "meant to be so, set `checkpoints: {guard: false}`."
)


def assign_shares(listings: Listings, model_from: str) -> dict[str, ModelShare]:
    """Return each node's share of the model. Nothing is dropped unless the leader is known to have it."""
    (leader, own), *others = ((host, listing.files or []) for host, listing in listings.items())
    files, folders = set(own), _folders(own)
    shares = {leader: ModelShare()}
    for host, names in others:
        if model_from == "all":
            free = [name for name in names if name not in folders and files.isdisjoint({name, *_folders([name])})]
            shares[host] = ModelShare(keep=free if free != names else None)
            files.update(free)
            folders |= _folders(free)
        else:
            shares[host] = ModelShare(keep=[], drop=[name for name in names if name in files])
    return shares


def truncated(listings: Listings, model_from: str) -> Verdict | None:
    """Return a verdict on the model's files that their own format proves truncated."""
    return _verdict_on_files(listings, model_from, lambda listing: listing.truncated, "are truncated", _FINISH_THE_SAVE)


def doubtful(listings: Listings, model_from: str) -> Verdict | None:
    """Return a warning about the model's files that a killed rank may have left half-written."""
    return _verdict_on_files(
        listings, model_from, lambda listing: listing.doubtful, "are empty or were open at the kill", _SAVE_BY_RENAME
    )


def model_failure(listings: Listings, model_from: str, teardown: Verdict | None) -> Verdict | None:
    """Return why a job that has run to its end has no model. `teardown` is about ranks that crashed as they exited."""
    if partial := truncated(listings, model_from):
        return replace(partial, evidence=[teardown.summary] if teardown else [])
    if teardown and all(listing.files == [] for listing in listings.values()):
        return replace(teardown, summary=f"{teardown.summary}, and there is no model", advice=_SAVE_BEFORE_EXIT)
    return None


def last_warnings(listings: Listings, model_from: str, outcome: Outcome, publishes: bool) -> list[Verdict]:
    """Return the warnings about the model at the end of the job, without repeating the job's own verdict."""
    partial = truncated(listings, model_from)
    if partial and outcome.verdict and outcome.verdict.summary == partial.summary:
        partial = None
    elif partial and outcome.state != "completed":
        partial = replace(partial, summary=f"the job ended during a save, so {partial.summary}", advice=_SAVE_BY_RENAME)
    completed = outcome.state == "completed"
    other = _missing_files_warning(listings, model_from, publishes) if completed else doubtful(listings, model_from)
    return [warning for warning in (partial, other) if warning]


def _verdict_on_files(
    listings: Listings, model_from: str, names_in: Callable[[ModelListing], list[str]], what: str, advice: str
) -> Verdict | None:
    """Return a verdict on the files that `names_in` picks from each listing, if any is part of the model."""
    found = {
        host: names
        for host, share in assign_shares(listings, model_from).items()
        if (names := [name for name in names_in(listings[host]) if share.keep is None or name in share.keep])
    }
    if not found:
        return None
    files = name_some(name for names in found.values() for name in names)
    return blame_nodes("model-incomplete", found, f"model files on {name_some(found)} {what}: {files}", advice=advice)


def _missing_files_warning(listings: Listings, model_from: str, publishes: bool) -> Verdict | None:
    """Return a warning if followers saved files that the model leaves out, or if no node saved any."""
    (leader, own), *others = ((host, listing.files) for host, listing in listings.items())
    known = {*(own or ()), *_folders(own or ())}  # another node's link to a folder is still a link
    extra = {host: lacking for host, names in others if (lacking := set(names or ()) - known)}
    if extra and model_from == "leader":
        files = name_some(name for names in extra.values() for name in names)
        summary = f"{name_some(extra)} saved model files that {leader} lacks ({files}); they are in the output, "
        return blame_nodes("model-incomplete", extra, summary + "and `model_from: all` would put them in the model")
    if own == [] and not extra and publishes:
        return blame_nodes("model-missing", [], "the job completed, but saved nothing in the model folder")
    return None


def _folders(names: Iterable[str]) -> set[str]:
    return {str(folder) for name in names for folder in PurePath(name).parents}
