"""Checks that this machine and this account are ready for a job. It only reads, and each miss comes with its fix."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from orchestrator.aws import access
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.messages import has_subscriber
from orchestrator.aws.s3 import split_uri
from orchestrator.aws.stack import StackOutputs, stack_outputs
from orchestrator.aws.supervisor import why_outdated
from orchestrator.backends.sagemaker import review, supervision
from orchestrator.backends.sagemaker.target import role_and_bucket
from orchestrator.contract.errors import UsageError
from orchestrator.contract.relaunch import MANIFEST_PREFIX
from orchestrator.images.docker import docker_problem
from orchestrator.job.checks.fallbacks import fallback_jobs
from orchestrator.job.checks.request import check_request
from orchestrator.job.instances import has_efa
from orchestrator.job.request.build import ROOT_PREFIX, build_policy, build_request
from orchestrator.job.request.submission import RunPolicy, Target
from orchestrator.job.spec.model import BuiltImage, Job, Vpc

Readiness = Literal["ok", "warning", "failed"]

_OLDEST_TORCH = (2, 2)
_SAMPLE_JOB = {"name": "sample", "train": "true", "instance": "ml.g4dn.xlarge", "nodes": 2}
_BEFORE_AWS = ("stack", "supervisor", "role", "bucket", "quota", "security groups")
_CHECKPOINT_ACTIONS = {
    "sagemaker": ("s3:PutObject", "s3:GetObject"),
    "agent": ("s3:PutObject", "s3:GetObject", "s3:DeleteObject", "s3:AbortMultipartUpload"),
}


@dataclass(frozen=True)
class Check:
    """The result of one check of readiness."""

    subject: str
    state: Readiness  # `failed` is what would stop the job on SageMaker
    detail: str


def examine(job: Job | None, region: str | None = None) -> Iterator[Check]:
    """Yield each check as it finishes. Without a job, a sample one stands in."""
    aws = Aws(region or (job.region if job else None))
    reachable = True
    for check in _sign_in_checks(aws):
        reachable = reachable and check.state == "ok"
        yield check
    if reachable:
        yield from _account_checks(aws, job)
    else:
        yield from (Check(subject, "warning", "not checked; fix the above first") for subject in _BEFORE_AWS)
    yield _docker_check(job)
    yield _torch_check()


def _sign_in_checks(aws: Aws) -> Iterator[Check]:
    try:
        region = Check("region", "ok", aws.region)
    except (UsageError, AwsError) as error:
        region = Check("region", "failed", str(error))
    try:
        caller = aws.client("sts", region.detail if region.state == "ok" else "us-east-1").get_caller_identity()
        yield Check("credentials", "ok", caller["Arn"])
    except AwsError as error:
        yield Check("credentials", "failed", str(error))
    yield region


def _account_checks(aws: Aws, given: Job | None) -> Iterator[Check]:
    job = given or Job.model_validate(_SAMPLE_JOB)
    stack, problem = None, f"there is none in {aws.region}; run `orchestrator setup`"
    try:
        stack = stack_outputs(aws)
    except AwsError as error:
        problem = str(error)
    role, bucket = role_and_bucket(aws, job, stack, create=False)
    if stack:
        yield Check("stack", "ok", f"found in {aws.region}")
    else:
        yield Check("stack", "warning" if role and bucket and job.vpc is not True else "failed", problem)
    yield _guarded("supervisor", lambda: _supervisor_check(aws, job, stack, role, bucket))

    unset = "there is none; run `orchestrator setup`, or name one in the job file"
    if role:
        yield _guarded("role", lambda: _role_check(aws, role, bucket, job))
    else:
        yield Check("role", "failed", unset)
    if bucket:
        yield _reviewed("bucket", bucket, review.check_bucket(aws, bucket, "the job's bucket"))
    else:
        yield Check("bucket", "failed", unset)

    policy = _policy(aws, job, stack, role, bucket)
    request = policy.choices[0].request
    allows = f"allows {job.nodes} x {' or '.join(job.instance)}"
    quota = _reviewed("quota", allows, review.check_quotas(aws, request, policy))
    yield quota if given or quota.state == "ok" else Check("quota", "warning", f"for a sample job, {quota.detail}")
    if job.training_plan and role:
        yield _reviewed("training plan", job.training_plan, review.check_training_plan(aws, request))
    for name, data in job.inputs.items():
        if data.uri:
            yield _reviewed(f"input {name}", data.uri, review.check_input(aws, name, data.uri))
    if isinstance(job.image, str):
        yield _reviewed("image", job.image, review.check_image(aws, job.image, request))
    if job.checkpoints.sync == "agent":
        yield _boto3_check(job)
    yield _guarded("security groups", lambda: _security_group_check(aws, given, stack))


def _policy(aws: Aws, job: Job, stack: StackOutputs | None, role: str | None, bucket: str | None) -> RunPolicy:
    """Return the job's policy, with requests that are good enough to be checked."""
    role = role or "arn:aws:iam::123456789012:role/any"
    target = Target(aws.region, role, bucket or "any", "", topic=stack.topic if stack else "")
    jobs = (job, *fallback_jobs(job))
    requests = [check_request(build_request(one, target, "any", "", {}), one).request for one in jobs]
    return build_policy(job, target, list(zip(jobs, requests, strict=True)))


def _supervisor_check(
    aws: Aws, job: Job, stack: StackOutputs | None, role: str | None, bucket: str | None
) -> tuple[Readiness, str]:
    policy = _policy(aws, job, stack, role, bucket) if job.has_manifest else None
    if "sns" in job.notify and not (stack and stack.topic):
        return "failed", f"`notify: sns` needs the stack's topic; {supervision.UPDATE_FIX}"
    unwatched, problems = supervision.review_supervision(aws, policy) if policy else (None, [])
    if unwatched:
        return "warning", "\n".join([unwatched, *problems])
    if not (stack and stack.supervisor):
        return "ok", "none; `orchestrator setup --supervisor` lets runs relaunch and notify with no client attached"
    if outdated := why_outdated(stack.supervisor, check_botocore=True):
        problems.append(f"{outdated}; {supervision.UPDATE_FIX}")
    problems += filter(None, [supervision.why_not_supervised(aws, stack, None)])
    if "sns" in job.notify and not has_subscriber(aws, stack.topic):
        problems.append("its topic has no confirmed subscriber; `orchestrator setup --email ADDRESS` mails a link")
    return ("warning", "\n".join(dict.fromkeys(problems))) if problems else ("ok", "deployed, current and running")


def _role_check(aws: Aws, role: str, bucket: str | None, job: Job) -> tuple[Readiness, str]:
    trusted = access.trusts_sagemaker(aws, role)
    if trusted is None:
        return "failed", f"{role} does not exist; check its spelling, or run `orchestrator setup` and leave `role` out"
    if not trusted:
        return "failed", f"SageMaker cannot assume {role}; add sagemaker.amazonaws.com to its trust policy"
    try:
        for action, arn, fix in _role_needs(role, aws.region, bucket, job):
            if not access.is_allowed(aws, role, action, arn):
                return "warning", f"the policies of {role} lack {action} on {arn}; {fix}"
        manifests = f"arn:{role.split(':')[1]}:s3:::{bucket}/{MANIFEST_PREFIX}/runs/*"
        if job.has_manifest and bucket and access.is_allowed(aws, role, "s3:PutObject", manifests):
            return "warning", f"{role} may write {manifests}, so a script could lift its run's budget; deny that"
    except AwsError:
        return "ok", f"{role} (its permissions could not be simulated)"
    return "ok", role


def _role_needs(role: str, region: str, bucket: str | None, job: Job) -> Iterator[tuple[str, str, str]]:
    """Yield each action that the role needs, its resource, and how to allow it."""
    _, partition, _, _, account, _ = role.split(":", 5)
    if bucket:
        yield "s3:PutObject", f"arn:{partition}:s3:::{bucket}/{ROOT_PREFIX}/runs/*", "allow that in its policy"
    if bucket and job.checkpoints.sync != "off" and "CheckpointConfig" not in job.sagemaker:
        fix = f"allow that in its policy, as `checkpoints.sync: {job.checkpoints.sync}` needs it"
        for action in _CHECKPOINT_ACTIONS[job.checkpoints.sync]:
            yield action, f"arn:{partition}:s3:::{bucket}/{ROOT_PREFIX}/checkpoints/*", fix
        yield "s3:ListBucket", f"arn:{partition}:s3:::{bucket}", fix
    for name, key in (split_uri(data.uri) for data in job.inputs.values() if data.uri):
        fix = f"for the stack's role, `orchestrator setup --data-bucket {name}`, with the buckets that it has already"
        yield "s3:GetObject", f"arn:{partition}:s3:::{name}/{key}*", fix
    for service, _, name in (reference.partition(":") for reference in job.secrets.values()):
        action, resource = {
            "secretsmanager": ("GetSecretValue", f"secret:{name}-??????"),  # AWS ends the ARN in six letters
            "ssm": ("GetParameter", f"parameter/{name.removeprefix('/')}"),
        }[service]
        arn = name if name.startswith("arn:") else f"arn:{partition}:{service}:{region}:{account}:{resource}"
        yield f"{service}:{action}", arn, "for the stack's role, widen `orchestrator setup --secret-prefix`"


def _boto3_check(job: Job) -> Check:
    if isinstance(job.image, str) or (isinstance(job.image, BuiltImage) and (job.image.dockerfile or job.image.base)):
        detail = "`sync: agent` needs boto3 in your image, which is not checked here; the job fails at once without it"
        return Check("checkpoints", "warning", detail)
    return Check("checkpoints", "ok", "the agent uploads them, with the boto3 of AWS's image")


def _security_group_check(aws: Aws, job: Job | None, stack: StackOutputs | None) -> tuple[Readiness, str]:
    if job and isinstance(job.vpc, Vpc):
        groups = job.vpc.security_groups
    else:
        groups = list(stack.security_groups) if stack and (not job or job.vpc) else []
    if not groups:
        if job and job.vpc:
            return "failed", "`vpc: true` needs the stack's VPC; run `orchestrator setup --vpc`"
        return "ok", "none are needed outside a VPC"
    try:
        closed = access.closed_directions(aws, groups)
    except AwsError as error:
        if error.code.startswith("InvalidGroup"):
            return "failed", f"{error.detail}; check `vpc.security_groups` and the region"
        raise
    if not closed:
        return "ok", f"{', '.join(groups)} let the nodes reach each other"
    commands = " and ".join(
        f"`aws ec2 authorize-security-group-{direction} --group-id {groups[0]} --protocol all "
        f"--source-group {groups[0]} --region {aws.region}`"
        for direction in closed
    )
    directions = " or ".join({"ingress": "inbound", "egress": "outbound"}[direction] for direction in closed)
    matters = not job or (job.nodes > 1 and ("ingress" in closed or any(map(has_efa, job.instance))))
    detail = f"no {directions} rule allows all traffic within {groups[0]}, so NCCL over EFA would hang; run {commands}"
    return "failed" if matters else "warning", detail


def _docker_check(job: Job | None) -> Check:
    if not (problem := docker_problem(compose=True)):
        return Check("Docker", "ok", "running, with Compose")
    if job and isinstance(job.image, BuiltImage) and docker_problem():
        return Check("Docker", "failed", problem)
    return Check("Docker", "warning", f"needed only for push and --on compose: {problem}")


def _torch_check() -> Check:
    fix = "needed only for --on local; pip install 'sagemaker-orchestrator[local]'"
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return Check("torch", "warning", f"not installed, and {fix}")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        return Check("torch", "warning", f"{version} is too old, but {fix}")
    return Check("torch", "ok", version)


def _reviewed(subject: str, detail: str, findings: Iterable[review.ReviewNote]) -> Check:
    """Turn the notes of a review into a check, which has `detail` if there are none."""

    def outcome() -> tuple[Readiness, str]:
        found = list(findings)
        state: Readiness = "failed" if any(finding.blocks for finding in found) else "warning"
        return (state, "\n".join(finding.text for finding in found)) if found else ("ok", detail)

    return _guarded(subject, outcome)


def _guarded(subject: str, check: Callable[[], tuple[Readiness, str]]) -> Check:
    """Run a check, and turn an AWS error into a warning."""
    try:
        return Check(subject, *check())
    except AwsError as error:
        return Check(subject, "warning", f"could not be checked: {error}")
