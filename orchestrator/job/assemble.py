"""Turn a loaded job into a Submission: the uploads, the plan, the checked request and the warnings."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.contract.errors import UsageError
from orchestrator.contract.layout import JOB_FILE, PLAN_CHANNEL, PLAN_FILE, SOURCE_CHANNEL
from orchestrator.contract.plan import Plan
from orchestrator.contract.relaunch import SWEEP_TAG
from orchestrator.job.checks.fallbacks import fallback_jobs, fallback_problems
from orchestrator.job.checks.key_warnings import key_warnings
from orchestrator.job.checks.keys import key_problems
from orchestrator.job.checks.launchers import launcher_warnings
from orchestrator.job.checks.request import check_request
from orchestrator.job.instances import has_gpus
from orchestrator.job.packing import Packer
from orchestrator.job.request.build import build_plan, build_policy, build_request, instances_of
from orchestrator.job.request.git import Commit
from orchestrator.job.request.stored import read_stored_job, store_job
from orchestrator.job.request.submission import Submission, Target, Upload
from orchestrator.job.request.uploads import make_upload
from orchestrator.job.spec.model import Job, for_rehearsal
from orchestrator.job.spec.overrides import Overrides, apply_overrides, remove, resolve_paths
from orchestrator.job.spec.problems import Origins, Problem
from orchestrator.job.spec.validation import validate

_FIXED_ON_RESUME = ("source", "image", "region", "bucket", "local")


def make_submission(
    job: Job, target: Target, name: str, *, dry_run: bool = False, packer: Packer | None = None
) -> Submission:
    """Build the submission for a job that `for_backend` returned. Uploads nothing. Raises UsageError."""
    # A dry run gives the same request each time, so that two can be compared.
    return _assemble(job, target, name, "dry-run" if dry_run else secrets.token_hex(8), packer or Packer(), {})


def resumed_submission(
    stored: bytes, old_request: Mapping[str, Any], overrides: Overrides, name: str, on: str = "sagemaker"
) -> Submission:
    """Build a new run of a stored job, on the code, image and inputs that were uploaded then. Raises UsageError."""
    tree, target, commit = read_stored_job(stored)
    old = validate(tree).job
    remove(tree, ("sagemaker", "CheckpointConfig"))  # or the new run would write over the original's
    remove(tree, ("tags", SWEEP_TAG))
    origins = Origins("the run's job")
    problems = apply_overrides(tree, overrides, origins)
    message = "cannot change, as a resumed run keeps its code and image; for that, submit the job file with --from"
    problems += [Problem(key, message) for key in origins.overridden if key[0] in _FIXED_ON_RESUME]
    if any(key[0] == "inputs" for key in origins.overridden):
        resolve_paths(tree, Path.cwd(), set())
    validated = validate(tree)
    job = validated.job
    job._origins = origins
    if job.vpc is True and old.vpc is not True and not target.subnets:
        problems.append(Problem(("vpc",), "was not the stack's in that run; give its subnets and security_groups"))
    if "sns" in job.notify and not target.topic and on == "sagemaker":
        problems.append(Problem(("notify",), "did not use the stack's topic in that run; give its ARN, as sns:ARN"))
    if problems := problems + (validated.problems or list(key_problems(job, on)) or list(fallback_problems(job, on))):
        raise origins.error(problems)

    job = job if on == "sagemaker" else for_rehearsal(job)
    unchanged = {SOURCE_CHANNEL} | {
        channel
        for channel, data in old.inputs.items()
        if data.folder and channel in job.inputs and job.inputs[channel].location == data.location
    }
    reused = {
        channel["ChannelName"]: channel["DataSource"]["S3DataSource"]["S3Uri"]
        for channel in old_request["InputDataConfig"]
        if channel["ChannelName"] in unchanged
    }
    target = replace(target, role=job.role or target.role)
    submission = _assemble(job, target, name, secrets.token_hex(8), Packer(), reused, commit)
    submission.warnings.extend(_cpu_image_warnings(job, target))
    return submission


def _assemble(
    job: Job,
    target: Target,
    name: str,
    nonce: str,
    packer: Packer,
    reused: Mapping[str, str],
    commit: Commit | None = None,
) -> Submission:
    """Pack the job's files, then build and check the request that points at them.

    `reused` has the S3 prefixes of the channels that an earlier run uploaded, and `commit` is that of its source.
    """
    plan, packed, warnings = build_plan(job), [], list(launcher_warnings(job))
    try:
        if job.source and SOURCE_CHANNEL not in reused:
            source = packer.source(job, job.source, target.bucket)
            packed, commit, warnings = [source.upload], source.commit, warnings + source.warnings
        for channel, data in job.inputs.items():
            if data.folder and channel not in reused:
                packed.append(packer.input(job, channel, data.folder, target.bucket))
    except OSError as error:
        raise UsageError(f"cannot pack the job's files ({error}); fix that, or leave the file out") from error

    stored = store_job(job, target, commit)
    uploads = [packer.agent(target.bucket), _plan_upload(plan, stored, target), *packed]
    staged = {upload.channel: upload.uri for upload in uploads} | dict(reused)
    checked = check_request(build_request(job, target, name, nonce, staged), job)
    if checked.problems:
        raise job._origins.error(checked.problems)
    warnings = [*key_warnings(job, checked.request), *warnings, *checked.warnings]
    submission = Submission(checked.request, plan, uploads, warnings)
    return _with_policy(submission, job, target, nonce, staged, stored) if job.has_manifest else submission


def _with_policy(
    submission: Submission, job: Job, target: Target, nonce: str, staged: Mapping[str, str], stored: bytes
) -> Submission:
    """Add what later jobs need. Each fallback's request is built and checked now, as nobody will be there to fix it."""
    uploads, warnings = list(submission.uploads), list(submission.warnings)
    choices = [(job, submission.request)]
    for number, fallback in enumerate(fallback_jobs(job), 1):
        plan = _plan_upload(build_plan(fallback), stored, target)  # `resume` starts from the job as it was written
        uploads += [plan] if plan not in uploads else []
        request = build_request(fallback, target, submission.name, nonce, {**staged, PLAN_CHANNEL: plan.uri})
        if (checked := check_request(request, fallback)).problems:
            raise job._origins.error(checked.problems)
        # Without max_wait, which `spot: false` leaves with nothing to do.
        quiet = fallback.model_copy(update={"max_wait": None, "relaunch": None})
        found = [*key_warnings(quiet, checked.request), *check_request(request, quiet).warnings]
        found += _cpu_image_warnings(fallback, target) if not any(map(has_gpus, instances_of(job))) else []
        warnings += [f"Under fallback {number}: {warning}" for warning in found if warning not in submission.warnings]
        choices.append((fallback, checked.request))
    return replace(submission, uploads=uploads, warnings=warnings, policy=build_policy(job, target, choices))


def _plan_upload(plan: Plan, stored: bytes, target: Target) -> Upload:
    files = {PLAN_FILE: plan.to_json().encode(), JOB_FILE: stored}
    return make_upload(PLAN_CHANNEL, files, target.bucket)


def _cpu_image_warnings(job: Job, target: Target) -> list[str]:
    if any(map(has_gpus, instances_of(job))) and "-cpu-" in target.image:
        return ["The run keeps its CPU image, so it will not use the new instance's GPUs."]
    return []
