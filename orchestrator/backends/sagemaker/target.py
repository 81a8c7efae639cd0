"""Where a job goes: what its file says, else the stack from `setup`, else Studio's defaults."""

from orchestrator.aws import sdk
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.stack import StackOutputs, stack_outputs
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.progress import Progress
from orchestrator.job.request.images import aws_image
from orchestrator.job.request.submission import Target
from orchestrator.job.spec.model import BuiltImage, Job


def resolve(aws: Aws, job: Job, *, dry_run: bool, progress: Progress) -> Target:
    """Return the job's target. One that names its region, role and bucket needs no network, but to push an image."""
    stack, refusal = None, None
    if not job.role or not job.bucket or job.vpc is True or "sns" in job.notify:
        try:
            stack = stack_outputs(aws)
        except AwsError as error:
            if error.kind != "denied":  # Studio's role may well not read stacks
                raise
            refusal = error

    role, bucket = role_and_bucket(aws, job, stack, create=not dry_run)
    if not (role and bucket):
        raise _unset([key for key, value in (("role", role), ("bucket", bucket)) if not value], aws.region, refusal)

    if stack and not job.role and bucket != stack.bucket:
        progress(
            f"warning: the stack's role may write only to {stack.bucket}, so the model will be lost unless {bucket} "
            "admits it; leave `bucket` out, or name a `role` that may write there",
            0,
            None,
        )
    subnets, security_groups = _network(stack, refusal) if job.vpc is True else ((), ())
    if "sns" in job.notify and not (stack and stack.topic):
        cause = f"it could not be read ({refusal})" if refusal else "run `orchestrator setup --supervisor`"
        raise UsageError(f"`notify: sns` needs the stack's topic; {cause}, or name a topic as sns:ARN")
    image = _image(aws, job, role, dry_run, progress)
    return Target(aws.region, role, bucket, image, subnets, security_groups, stack.topic if stack else "")


def role_and_bucket(aws: Aws, job: Job, stack: StackOutputs | None, *, create: bool) -> tuple[str | None, str | None]:
    """Return the role and the bucket, where known. `create` lets the SDK make Studio's bucket if it is missing."""
    role, bucket = job.role or (stack and stack.role), job.bucket or (stack and stack.bucket)
    if not (role and bucket) and sdk.is_installed() and (own_role := (studio := sdk.StudioDefaults(aws)).role()):
        return role or own_role, bucket or studio.bucket(create=create)
    return role or None, bucket or None


def _unset(keys: list[str], region: str, refusal: AwsError | None) -> OrchestratorError:
    problem, spelled = f"the job has no {' and no '.join(keys)}", " and ".join(f"`{key}`" for key in keys)
    if refusal:
        return OrchestratorError(f"{problem}; put {spelled} in the job file, or let the stack be read: {refusal}")
    return UsageError(f"{problem}; run `orchestrator setup` once in {region}, or put {spelled} in the job file")


def _network(stack: StackOutputs | None, refusal: AwsError | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if refusal:
        raise OrchestratorError(f"list subnets and security_groups under `vpc`, or let the stack be read: {refusal}")
    if not stack or not stack.subnets:
        raise UsageError(
            "`vpc: true` needs the stack's VPC; run `orchestrator setup --vpc`, or list subnets and security_groups"
        )
    return tuple(stack.subnets), tuple(stack.security_groups)


def _image(aws: Aws, job: Job, role: str, dry_run: bool, progress: Progress) -> str:
    if isinstance(job.image, str):
        return job.image
    if not isinstance(job.image, BuiltImage):
        return aws_image(job, aws.region)
    if dry_run:
        progress("the image is not built in a dry run, so the request holds a placeholder for it", 0, None)
        return f"{role.split(':')[4]}.dkr.ecr.{aws.region}.amazonaws.com/orchestrator:not-built-yet"

    from orchestrator.images.push import push_job_image  # only a job that builds its image needs Docker

    pushed = push_job_image(job, aws, progress)
    for warning in pushed.warnings:
        progress(f"warning: {warning}", 0, None)
    return pushed.uri
