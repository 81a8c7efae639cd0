"""Messages that explain why a path which a job names is missing, here or on the node."""

import os
from pathlib import Path

from orchestrator.job.request.bundle import is_excluded
from orchestrator.job.spec.problems import nearest


def why_not_on_node(source: Path | None, name: str) -> str | None:
    """Return why a file, named relative to the source, would not reach the node, and the fix. None if it would."""
    if not source:
        return f"{name} would not reach the node; add source, the folder that holds it"
    relative = os.path.normpath(name)
    if is_outside(relative):
        return f"{name} is outside source, so it would not reach the node; give a path within {source}"
    if not os.path.isfile(source / relative):
        return why_missing(source / relative, "file", "the path is relative to source")
    if is_excluded(source, relative):
        return f"{name} is ignored, so it would not reach the node; {how_to_send(source, relative)}"
    return None


def how_to_send(source: Path, name: str) -> str:
    """Return the fix for an ignored file. As in git, no line brings it back while its folder is ignored."""
    folders = (folder.as_posix() for folder in reversed(Path(name).parents[:-1]))
    ignored = next((f"{folder}/" for folder in folders if is_excluded(source, folder)), name)
    return f"add !{ignored} to .orchestratorignore"


def is_outside(name: str) -> bool:
    return os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == ".."


def why_missing(path: Path, kind: str, advice: str = "paths are relative to the job file") -> str:
    if os.path.exists(path):
        return f"{path} is not a {kind}; name a {kind}"
    try:
        meant = nearest(path.name, os.listdir(path.parent)[:1000])
    except (OSError, ValueError):
        meant = None
    return f"there is no {kind} {path}; " + (f"did you mean {meant}?" if meant else advice)
