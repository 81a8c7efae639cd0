"""Finds the weights and tracker files that training left in its working folder, which ends with the node."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.contract.names import name_some
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.node.config.node import NodeConfig

_WEIGHTS = re.compile(r".*(\.(pt|pth|pth\.tar|ckpt|safetensors|distcp|onnx|gguf)|model[^/]*\.bin)")
# By the group that is shown. An online W&B run has been sent, and its folder is wandb/run-*.
_TRACKERS = re.compile(r"(.*wandb/offline-run-[^/]*|.*mlruns)/.*|(.*mlflow\.db|.*tfevents\.[^/]*)")
_SEARCH_SECONDS = 2  # a job that is being stopped has few to spare


def leftover_warning(config: NodeConfig, since: float) -> Verdict | None:
    """Warn of such files that were written since then, unless a folder that is kept has one of that name and size."""
    layout, deadline = config.layout, time.monotonic() + _SEARCH_SECONDS
    if layout.root.is_relative_to(config.folder):  # a job without a source may run in `/`
        return None
    left: dict[tuple[str, int], str] = {}
    for path, status in _files(config.folder, deadline):
        name = path.relative_to(config.folder).as_posix()
        if status.st_mtime >= since and (match := _TRACKERS.fullmatch(name) or _WEIGHTS.fullmatch(name)):
            left[path.name, status.st_size] = (match[1] or match[2]) if match.re is _TRACKERS else name
    for folder in (layout.model, layout.output, layout.tensorboard, layout.checkpoints) if left else ():
        for path, status in _files(folder, deadline):
            left.pop((path.name, status.st_size), None)
    if not left:
        return None
    summary = f"the script wrote {name_some(left.values())} in its working folder, which is not kept"
    return blame_nodes("files-left-behind", [], summary)


def _files(folder: Path, deadline: float) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the files below a folder until the deadline. Links, and hidden folders such as caches, are passed over."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names):
            if time.monotonic() > deadline:
                return
            with suppress(OSError):
                if not path.is_symlink():
                    yield path, path.stat()
