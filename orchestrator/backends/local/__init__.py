"""`--on local`: one agent per node on loopback, with neither Docker, root nor AWS.

Start with `agents.py`, which runs the nodes. `backends/machine/` does the rest.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

from orchestrator.backends.base import Review
from orchestrator.backends.machine.backend import MachineBackend
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.backends.machine.nodes import Nodes
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.job.request.submission import Submission

if TYPE_CHECKING:
    from orchestrator.job.spec.model import Job


class LocalBackend(MachineBackend):
    """Runs each node as a process of this machine, with the caller's Python and torch."""

    name = "local"

    def image(self, job: "Job", *, dry_run: bool, progress: Progress) -> str:
        return job.image if isinstance(job.image, str) else "local"

    def review(self, submission: Submission) -> Review:
        review = super().review(submission)
        if not (submission.plan.requirements or importlib.util.find_spec("torch")):
            raise OrchestratorError(f"a local run needs torch; install it with `{sys.executable} -m pip install torch`")
        return review

    def nodes(self, folder: RunFolder) -> Nodes:
        from orchestrator.backends.local.agents import LocalNodes  # lazy, so that reading a run starts fast

        return LocalNodes(folder)
