"""The `/opt/ml` tree of a SageMaker training container, and our own names within it."""

from dataclasses import dataclass
from pathlib import Path

SAGEMAKER_ROOT = "/opt/ml"

# All that a local run changes for a node: where the tree is, and JSON such as {"algo-1": "127.0.0.1:40001"}.
ROOT_VARIABLE = "ORCHESTRATOR_ROOT"
PEERS_VARIABLE = "ORCHESTRATOR_PEERS"
# The names, with commas between them, of the secrets that a local run passes as variables.
SECRETS_VARIABLE = "ORCHESTRATOR_PASSED_SECRETS"

AGENT_CHANNEL, AGENT_FILE = "orchestrator-agent", "agent.pyz"
PLAN_CHANNEL, PLAN_FILE = "orchestrator-plan", "plan.json"
JOB_FILE = "job.json"  # beside the plan
SOURCE_CHANNEL, SOURCE_FILE = "orchestrator-source", "source.tar.gz"
OWN_CHANNELS = (AGENT_CHANNEL, PLAN_CHANNEL, SOURCE_CHANNEL)

# In the source archive, beside a pyproject.toml or uv.lock that `requirements` names: what the client read from it.
PROJECT_REQUIREMENTS_FILE = ".orchestrator-requirements.json"

# The agent's own folder among the checkpoints.
STATE_FOLDER = ".orchestrator"
# SageMaker's checkpoint sync writes the first two beside a file, and does not upload the third.
UPLOADING_SUFFIX, UPLOADED_SUFFIX = ".sagemaker-uploading", ".sagemaker-uploaded"
IGNORED_SUFFIX = ".sagemaker-ignore"
MARKER_SUFFIXES = (UPLOADING_SUFFIX, UPLOADED_SUFFIX, IGNORED_SUFFIX)

STOP_GRACE_SECONDS = 120
STOPPED_EXIT_CODE = 143


@dataclass(frozen=True)
class Layout:
    """The paths of the `/opt/ml` tree, under a root that a local run can move."""

    root: Path = Path(SAGEMAKER_ROOT)

    @property
    def config(self) -> Path:
        return self.root / "input" / "config"

    @property
    def channels(self) -> Path:
        return self.root / "input" / "data"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def output(self) -> Path:
        return self.root / "output" / "data"

    @property
    def tensorboard(self) -> Path:
        return self.root / "output" / "tensorboard"

    @property
    def failure(self) -> Path:
        return self.root / "output" / "failure"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def checkpoint_config(self) -> Path:
        """The file that exists only if SageMaker syncs the checkpoints."""
        return self.config / "checkpointconfig.json"

    @property
    def staged_agent(self) -> Path:
        return self.channels / AGENT_CHANNEL / AGENT_FILE

    @property
    def staged_plan(self) -> Path:
        return self.channels / PLAN_CHANNEL / PLAN_FILE

    @property
    def staged_source(self) -> Path:
        return self.channels / SOURCE_CHANNEL / SOURCE_FILE
