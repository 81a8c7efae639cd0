"""Ownership and modes of the nodes' files. What a container writes belongs to the image's user, seldom the caller."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.checkpoints import STORE_VARIABLE
from orchestrator.contract.layout import Layout
from orchestrator.images.compose import STORE
from orchestrator.images.docker import docker, succeeds

_CHECK_SECONDS = 0.5

# The owner is read inside the container, because rootless Docker maps the caller to another number there.
_RESTORE_OWNER = """import os, sys
os.chdir("/mnt")
owner = os.stat(".")
for tree in sys.argv[1:]:
    for parent, folders, files in os.walk(tree):
        for name in folders + files:
            os.lchown(os.path.join(parent, name), owner.st_uid, owner.st_gid)"""


def open_to_containers(folder: RunFolder) -> None:
    """Open the trees to whichever user the image has, inside a folder that is closed to this machine's other users."""
    for tree in _mounted(folder):
        tree.parent.chmod(0o700)
        tree.chmod(0o777)
        for path, status in _entries(tree):
            path.chmod(0o777 if stat.S_ISDIR(status.st_mode) else 0o666)


def keep_checkpoints_open(folder: RunFolder, trees: dict[str, Path], until: threading.Event) -> None:
    """Keep the checkpoint folders open to the caller, who reads them and writes markers, until the event is set.

    What a script makes with `tempfile` is open to its owner alone.
    """
    while not until.wait(_CHECK_SECONDS):
        for container, root in trees.items():
            if "CheckpointConfig" in folder.request and _is_closed(Layout(root).checkpoints, stat.S_IWOTH):
                succeeds("exec", "--user=0", container, "chmod", "-R", "a+rwX", str(Layout().checkpoints))
            if _mounts_store(folder) and _is_closed(folder.checkpoints, stat.S_IXOTH):
                succeeds("exec", "--user=0", container, "chmod", "-R", "a+rX", STORE)


def restore_owner(folder: RunFolder, image: str) -> None:
    """Make the caller the owner of what the containers wrote, from a container that runs as root."""
    trees = [tree for tree in _mounted(folder) if any(status.st_uid != os.getuid() for _, status in _entries(tree))]
    for root in {folder.path, folder.checkpoints.parent}:  # a later job of a run has its store in the first's folder
        if not (names := [str(tree.relative_to(root)) for tree in trees if tree.is_relative_to(root)]):
            continue
        source = str(root).replace('"', '""')
        options = ["--rm", "--user=0", "--network=none", f'--mount=type=bind,"source={source}",target=/mnt']
        docker("run", *options, "--entrypoint=python3", image, "-c", _RESTORE_OWNER, *names)


def _mounts_store(folder: RunFolder) -> bool:
    return STORE_VARIABLE in folder.request.get("Environment", {})


def _mounted(folder: RunFolder) -> list[Path]:
    return [*folder.scratch.glob("algo-*"), *([folder.checkpoints] if _mounts_store(folder) else [])]


def _is_closed(root: Path, needed_of_folders: int) -> bool:
    return any(
        not status.st_mode & (needed_of_folders if stat.S_ISDIR(status.st_mode) else stat.S_IROTH)
        for _, status in _entries(root)
        if status.st_uid != os.getuid()
    )


def _entries(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in folders + files):
            with suppress(OSError):  # gone since, or in a folder that is not ours to enter
                yield path, path.lstat()
