"""The supervisor function, which Lambda calls when a training job changes its state, and on a timer.

An event only says which run to look at. It may be late, repeated or lost, so every fact is read afresh.
"""

import os
import random
import time
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.aws import s3
from orchestrator.aws.clients import Aws
from orchestrator.backends.sagemaker import SageMakerBackend
from orchestrator.backends.sagemaker.control import heartbeat_uri, open_runs
from orchestrator.contract.errors import NoSuchRunError
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, manifest_uri, run_of, variable_of
from orchestrator.runs.relaunch.decider import Decider
from orchestrator.runs.relaunch.stored import NoManifestError
from orchestrator.runs.relaunch.sweeps import SweepDecider, runs_of_sweep

BUCKET_VARIABLE = "ORCHESTRATOR_BUCKET"

_WORKING_SECONDS = 180  # the template's timeout leaves time for the run that is begun last
_UNWRITTEN_SECONDS = 3600  # after that, a run that is listed as open and has no manifest will not get one


def handler(event: Mapping[str, Any], context: object = None) -> None:
    bucket, aws = os.environ[BUCKET_VARIABLE], Aws()
    backend = SageMakerBackend(aws.region)
    if job := event.get("detail", {}).get("TrainingJobName"):
        _on_state_change(backend, aws, bucket, job)
    else:
        _on_timer(backend, aws, bucket)


def _on_state_change(backend: SageMakerBackend, aws: Aws, bucket: str, job: str) -> None:
    try:
        location = variable_of(backend.describe(job).request, MANIFEST_VARIABLE)
        is_safe = location and location == manifest_uri(bucket, run_of(location))  # no other is, from the jobs
        if location and is_safe and (sweep := _step(backend, location)):
            _step_sweep(backend, sweep, dict(open_runs(aws, bucket)), time.monotonic() + _WORKING_SECONDS)
    except (NoSuchRunError, NoManifestError):
        pass


def _on_timer(backend: SageMakerBackend, aws: Aws, bucket: str) -> None:
    deadline, failures = time.monotonic() + _WORKING_SECONDS, []
    runs = list(open_runs(aws, bucket))
    s3.write_object(aws, heartbeat_uri(bucket), b"")
    random.shuffle(runs)  # so that the same ones are not left over each time
    decided: set[str] = set()
    for location, listed in runs:
        if time.monotonic() > deadline:
            break
        try:
            if location not in decided and (sweep := _step(backend, location)):
                decided.update(runs_of_sweep(sweep, dict(runs)))
                _step_sweep(backend, sweep, dict(runs), deadline)
        except NoManifestError:
            if time.time() - listed > _UNWRITTEN_SECONDS:
                backend.control(location).mark_done()
        except Exception as error:  # one run's error must not keep the others waiting
            failures.append(error)
            print(f"{run_of(location)}: {traceback.format_exc()}")
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(runs)} runs could not be decided") from failures[0]


def _step_sweep(backend: SageMakerBackend, sweep: str, open_locations: Iterable[str], deadline: float) -> None:
    SweepDecider(backend, runs_of_sweep(sweep, open_locations)).step(deadline)


def _step(backend: SageMakerBackend, location: str) -> str | None:
    """Decide about one run, and return the name of its sweep, whose next run may now have its turn."""
    decider = Decider(backend, backend.control(location))
    print(f"{run_of(location)}: {type(decider.step()).__name__}")
    for target, why in decider.outbox.unusable.items():
        print(f"{run_of(location)}: {target} cannot be notified: {why}")
    return decider.sweep
