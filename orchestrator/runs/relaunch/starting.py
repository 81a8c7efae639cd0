"""Makes the manifest of a new run, and starts its first job."""

import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.backends import notes
from orchestrator.backends.base import Backend, RunControl
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.job.request.submission import RunPolicy, Submission
from orchestrator.runs.relaunch import spending
from orchestrator.runs.relaunch.decision import CreateJob, decide
from orchestrator.runs.relaunch.jobs import ManifestJobs
from orchestrator.runs.relaunch.local import start_decider
from orchestrator.runs.relaunch.manifest import RunManifest
from orchestrator.runs.relaunch.stored import read_manifest


def look_up_prices(backend: Backend, policy: RunPolicy) -> dict[str, float]:
    """Return the prices that are known. Raise UsageError if the run has a budget and one is not."""
    prices = {}
    for instance in spending.instance_types(policy):
        why = "AWS lists none in this region"
        try:
            if price := backend.instance_price(instance):
                prices[instance] = price
                continue
        except OrchestratorError as error:
            why = str(error)
        if policy.budget:
            raise UsageError(
                f"budget needs the price of {instance}, which is not known ({why}); "
                "or remove budget, and limit the cost with max_runtime"
            )
    return prices


def first_job(manifest: RunManifest) -> CreateJob:
    """Return the run's first job, as the policy decides it. Raise UsageError if the budget does not buy one."""
    decision = decide(manifest, None, manifest.created)
    if isinstance(decision, CreateJob):
        return decision
    price = spending.dearest_price(manifest.policy.choices[0], manifest.prices) or 0
    raise UsageError(
        f"a budget of ${manifest.policy.budget:,.2f} buys too little at ${price:,.2f} an hour, as "
        f"{spending.ENDING_SECONDS // 60} minutes and any warm_pool are kept back for a job's end; raise budget"
    )


def start_run(
    on: str, backend: Backend, submission: Submission, manifest: RunManifest, *, detach: bool
) -> ManifestJobs:
    """Write the manifest, and then create the first job. A run that is to wait for quota starts without one."""
    control = backend.control(location := manifest.location_of(manifest.run))
    manifest = replace(manifest, created=time.time(), region=control.region)
    claim = first_job(manifest).claim
    _write_first(control, replace(manifest, claim=claim))

    jobs, refusal = ManifestJobs(location, on, backend), None
    try:
        backend.start(submission, detach=detach)
    except OrchestratorError as error:
        if error.refusal and not manifest.policy.waits_after(error.refusal):
            with suppress(OrchestratorError):  # the refusal is what the user must see
                control.remove()
        if not manifest.policy.waits_after(error.refusal):
            raise
        refusal = error
    try:
        jobs.decider.record_creation(manifest.run, claim, refusal)
        recorded = read_manifest(control).manifest
        if recorded.stop_requested or recorded.end:  # the retries of the create call can outlast a claim
            jobs.stop()
    except OrchestratorError:
        if refusal:  # else any decider finds the job by the claim
            raise refusal from None
    if on != "sagemaker":
        start_decider(manifest.run, [manifest.run], detach=detach)
    return jobs


def queue_run(on: str, backend: Backend, manifest: RunManifest) -> ManifestJobs:
    """Write the manifest of a sweep's run. A decider starts its first job when its turn has come."""
    control = backend.control(location := manifest.location_of(manifest.run))
    if control.region:
        notes.remember_region(manifest.run, control.region)
        notes.remember_bucket(control.region, location.split("/")[2])
    else:
        RunFolder.named(manifest.run).queue(on)
    _write_first(control, replace(manifest, created=time.time(), region=control.region))
    return ManifestJobs(location, on, backend)


def _write_first(control: RunControl, manifest: RunManifest) -> None:
    try:
        is_written = control.write(manifest.to_json(), None)
    except OrchestratorError as error:
        if error.transient:
            raise
        raise OrchestratorError(
            "sweeps, relaunch, budget, max_pending and notify need a manifest in the bucket, which could not be "
            f"written: {error}. `orchestrator setup` adds that right to an older stack"
        ) from error
    if not is_written:
        raise UsageError(f"a run named {manifest.run} already exists; choose another --name, or leave it out")
