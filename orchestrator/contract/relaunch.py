"""What the job file, the backends and the relaunch code agree on about a run of several jobs."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

# In every job of a run that has a manifest: its S3 URI, which ends in the run's name.
MANIFEST_VARIABLE = "ORCHESTRATOR_MANIFEST"
# CreateTrainingJob has no client token, so a retry knows its own job by this variable. A run's jobs share its value.
NONCE_VARIABLE = "ORCHESTRATOR_NONCE"

# In the bucket. The execution role cannot write here, so a script can neither launch jobs nor lift its budget.
MANIFEST_PREFIX = "orchestrator/manifests"

SWEEP_TAG = "orchestrator-sweep"  # on each job of a sweep's runs, with the sweep's name

RelaunchReason = Literal["node-lost", "gpu-fault", "capacity", "quota", "internal-error", "max_wait", "max_runtime"]
RELAUNCH_REASONS: tuple[RelaunchReason, ...] = get_args(RelaunchReason)
TOPIC_ARN = r"arn:aws[a-z-]*:sns:[a-z0-9-]+:[0-9]{12}:[A-Za-z0-9_-]{1,256}"  # not a FIFO topic, which needs a group
MAX_JOBS = 100  # in one run, however many of them write a checkpoint


def job_name(run: str, nonce: str, number: int) -> str:
    """Return the name of a run's job, counted from 1. Every decider derives the same, so only one can create it."""
    return run if number == 1 else f"{run[:49].rstrip('-')}-job{number}-{nonce[:6]}"


def may_be_later_job(name: str) -> bool:
    return bool(re.fullmatch(r".+-job[0-9]+-[0-9a-f]{6}", name))


def manifest_uri(bucket: str, run: str) -> str:
    return f"s3://{bucket}/{MANIFEST_PREFIX}/runs/{run}.json"


def run_of(manifest_location: str) -> str:
    return manifest_location.rpartition("/")[2].removesuffix(".json")


def variable_of(request: Mapping[str, Any], name: str) -> str | None:
    """Return a variable of a request, or of a job's description."""
    return request.get("Environment", {}).get(name) or None


def sweep_run_name(sweep: str, number: int) -> str:
    """Return the name of a sweep's run, counted from 1."""
    return f"{sweep}-{number}"
