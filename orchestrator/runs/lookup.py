"""Finds a run by its name. One on this machine is found without boto3 or the network."""

import re
from pathlib import Path

from orchestrator.backends import backend_named
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
from orchestrator.runs.jobs import RunJobs

_JOB_NAME = re.compile(r"arn:.*|[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")


def find_run(name: str, region: str | None = None) -> RunJobs:
    """Find the run of this name on this machine, or else the SageMaker training job of this name or ARN."""
    if folder := RunFolder.find(name):
        return RunJobs(name, folder.backend, backend_named(folder.backend))
    if not _JOB_NAME.fullmatch(name):
        raise NoSuchRunError(f"{name} is not the name of a run; `orchestrator list --on local` shows this machine's")
    backend = backend_named("sagemaker", region)
    try:
        return RunJobs(backend.describe(name).name, "sagemaker", backend)
    except NoSuchRunError:
        raise
    except OrchestratorError as error:
        kind = NoSuchRunError if _aws_is_not_set_up(error) else OrchestratorError
        raise kind(
            f"there is no run named {name} on this machine, and SageMaker could not be asked: {error}"
        ) from error


def names_a_run(source: str) -> bool:
    """Tell a run's name from a path. A run on this machine goes before a folder of its name, which ./NAME selects."""
    if source.startswith("arn:"):
        return True
    if not source.replace("-", "").isalnum():
        return False
    return not Path(source).exists() or RunFolder.find(source) is not None


def _aws_is_not_set_up(error: OrchestratorError) -> bool:
    from botocore.exceptions import NoCredentialsError  # slow to import

    return isinstance(error, UsageError) or isinstance(error.__cause__, NoCredentialsError)
