"""Collects what the nodes left when their supervisor died before it could."""

import fcntl
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.backends.base import FINAL_STATES, Description
from orchestrator.backends.home import HOME_VARIABLE, home
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.backends.machine.nodes import Nodes
from orchestrator.backends.machine.sync import checkpoint_files
from orchestrator.backends.machine.trees import copy_files, hosts_of, merge_results
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import AGENT_FILE, STOP_GRACE_SECONDS, Layout

# In any other phase, the nodes' disks are being filled from the store, and may hold a partial file.
_PHASES_AFTER_DOWNLOAD = ("Training", "Stopping", "Uploading")


def is_abandoned(folder: RunFolder) -> bool:
    """Return whether the supervisor died before it recorded the run's end."""
    return not folder.is_alive() and folder.read().state not in FINAL_STATES


def collect(folder: RunFolder, nodes: Nodes, failure: Description) -> None:
    """End the run as its supervisor would have, but leave the nodes' disks. `failure` becomes its record."""
    layouts = {host: Layout(folder.scratch / host) for host in hosts_of(folder.request)}
    with folder.log.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one collector at a time; the run's own lock would make it seem alive
        if not is_abandoned(folder):
            return
        _wait_for_agents(folder.name)
        nodes.remove()
        try:
            warnings = merge_results(layouts, folder.results)
            if folder.plan.checkpoint_sync == "sagemaker" and failure.phases[-1].name in _PHASES_AFTER_DOWNLOAD:
                copy_files(_newest_files(list(layouts.values())).items(), folder.checkpoints)
            folder.write(replace(failure, warnings=[*failure.warnings, *warnings]))
        except OSError as error:
            raise OrchestratorError(
                f"the results could not be collected ({error}); each node's disk is in {folder.scratch}"
            ) from error


def _wait_for_agents(run: str) -> None:
    """Wait for the run's agents to end. The supervisor's death sent them SIGTERM, so their scripts may be saving."""
    import psutil  # lazy, so that reading a run starts fast

    deadline = time.monotonic() + STOP_GRACE_SECONDS
    own = {"TRAINING_JOB_NAME": run, HOME_VARIABLE: str(home())}  # paths tell nothing, as a node may see /opt/ml
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                any(word.endswith(AGENT_FILE) for word in process.cmdline())
                and own.items() <= process.environ().items()
            ):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.1)


def _newest_files(layouts: list[Layout]) -> dict[str, Path]:
    """Return the newest copy of each checkpoint file on any node, without links, which the sync leaves out too."""
    found = (file for layout in layouts for file in checkpoint_files(layout.checkpoints).items())
    files = [(name, path) for name, path in found if not path.is_symlink()]
    return dict(sorted(files, key=lambda file: file[1].stat().st_mtime_ns))
