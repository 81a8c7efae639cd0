"""Checks of a CreateTrainingJob request against SageMaker's rules, with each problem traced to a job file key."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.contract.checkpoints import STORE_VARIABLE
from orchestrator.contract.layout import OWN_CHANNELS, SOURCE_CHANNEL, Layout
from orchestrator.contract.relaunch import MANIFEST_VARIABLE, NONCE_VARIABLE
from orchestrator.job.checks.service_model import conform, instance_types
from orchestrator.job.instances import nvme_gigabytes
from orchestrator.job.request.build import build_request, instances_of
from orchestrator.job.request.submission import Target
from orchestrator.job.spec.model import Job
from orchestrator.job.spec.problems import Key, Problem, nearest

_DAY = 86400
_ANY_TARGET = Target("us-east-1", "arn:aws:iam::123456789012:role/any", "any", "any", ("subnet-0",), ("sg-0",))
_REQUIRED_FIELDS: tuple[Key, ...] = (
    ("AlgorithmSpecification",),
    ("InputDataConfig",),
    ("ResourceConfig",),
    ("Environment", NONCE_VARIABLE),
    ("StoppingCondition", "MaxRuntimeInSeconds"),
)
_JOB_KEYS: dict[Key, str] = {
    ("HyperParameters",): "hyperparameters",
    ("Environment",): "env",
    ("Tags",): "tags",
    ("InputDataConfig",): "inputs",
    ("VpcConfig",): "vpc",
    ("RoleArn",): "role",
    ("EnableManagedSpotTraining",): "spot",
    ("AlgorithmSpecification", "TrainingImage"): "image",
    ("AlgorithmSpecification", "MetricDefinitions"): "metrics",
    ("ResourceConfig", "InstanceType"): "instance",
    ("ResourceConfig", "InstancePreferences"): "instance",
    ("ResourceConfig", "InstanceCount"): "nodes",
    ("ResourceConfig", "VolumeSizeInGB"): "volume_size",
    ("ResourceConfig", "KeepAlivePeriodInSeconds"): "warm_pool",
    ("StoppingCondition", "MaxRuntimeInSeconds"): "max_runtime",
    ("StoppingCondition", "MaxWaitTimeInSeconds"): "max_wait",
    ("StoppingCondition", "MaxPendingTimeInSeconds"): "max_pending",
    ("ResourceConfig", "TrainingPlanArn"): "training_plan",
}


@dataclass(frozen=True)
class CheckedRequest:
    """The result of `check_request`: the request to send, and its problems and warnings."""

    request: dict[str, Any]  # with raw fields in their proper types
    problems: list[Problem]
    warnings: list[str]


def request_problems(job: Job) -> list[Problem]:
    """Return what SageMaker would refuse in any account. This uses stand-ins, so nothing need be built or uploaded."""
    channels = [channel for channel in OWN_CHANNELS if job.source or channel != SOURCE_CHANNEL]
    channels += [name for name, data in job.inputs.items() if data.folder]
    request = build_request(job, _ANY_TARGET, "any", "any", dict.fromkeys(channels, "s3://any/any/"))
    return check_request(request, job).problems


def check_request(request: dict[str, Any], job: Job) -> CheckedRequest:
    """Check each field against botocore's model, and then the rules between fields."""
    request, problems = conform(request)
    if job.max_pending:  # its range is checked in the job's own units
        problems = [problem for problem in problems if problem.key[-1] != "MaxPendingTimeInSeconds"]
    # The rules between fields rely on each field's shape, which only raw fields can break.
    if not any(problem.key[0] in job.sagemaker for problem in problems):
        problems += [*_time_problems(request), *_resource_problems(request, job), *_channel_problems(request, job)]
        problems += [*_own_field_problems(request, job), *_checkpoint_problems(request, job)]
    warnings = [] if problems else list(_warnings(request, job))
    return CheckedRequest(request, [_in_job_terms(problem, job) for problem in problems], warnings)


def _time_problems(request: dict[str, Any]) -> Iterator[Problem]:
    limits = request.get("StoppingCondition", {})
    runtime = limits.get("MaxRuntimeInSeconds", _DAY)
    if runtime > 28 * _DAY:
        yield Problem(("StoppingCondition", "MaxRuntimeInSeconds"), "is over SageMaker's limit of 28d; shorten it")
    if request.get("EnableManagedSpotTraining") and limits.get("MaxWaitTimeInSeconds", 0) < runtime:
        message = "covers waiting and running together, so it must be at least max_runtime, which is 1d unless set"
        yield Problem(("StoppingCondition", "MaxWaitTimeInSeconds"), message, depends_on=("max_runtime",))


def _resource_problems(request: dict[str, Any], job: Job) -> Iterator[Problem]:
    resources = request.get("ResourceConfig", {})
    present = {name for name, value in resources.items() if value}
    if request.get("EnableManagedSpotTraining"):
        present.add("spot")
    exclusions = {
        "InstancePreferences": ("spot", "InstanceType", "InstanceGroups", "InstancePlacementConfig"),
        "InstanceGroups": ("InstanceType", "InstanceCount"),
        "KeepAlivePeriodInSeconds": ("spot", "InstanceGroups"),
    }
    for field, others in exclusions.items():
        if field in present and (other := next((other for other in others if other in present), None)):
            subject = "a list of types " if field == "InstancePreferences" else ""
            yield Problem(("ResourceConfig", field), f"{subject}cannot be combined with {other}; drop one of the two")
    for field in present & {"SelectedInstanceType", "SelectedInstanceCount"}:
        yield Problem(("ResourceConfig", field), "is only ever returned by SageMaker; remove it")
    for instance in instances_of(job):
        if not (disk := nvme_gigabytes(instance)):
            continue
        if resources.get("VolumeSizeInGB", 0) > disk:
            message = f"is more than the {disk} GB that {instance} has, and gives in full; remove it or change the type"
            yield Problem(("ResourceConfig", "VolumeSizeInGB"), message)
        if "VolumeKmsKeyId" in present:
            yield Problem(("ResourceConfig", "VolumeKmsKeyId"), f"is not allowed on {instance}'s own disks; remove it")


def _channel_problems(request: dict[str, Any], job: Job) -> Iterator[Problem]:
    channels = request.get("InputDataConfig", [])
    names = Counter(channel["ChannelName"] for channel in channels)
    sources = [channel["DataSource"].get("S3DataSource", {}) for channel in channels]
    for index, (channel, s3) in enumerate(zip(channels, sources, strict=True)):
        key, mode = ("InputDataConfig", index), channel.get("InputMode", "File")
        if names[channel["ChannelName"]] > 1:
            yield Problem(key, f"two channels are named {channel['ChannelName']}; rename one")
        if "FileSystemDataSource" in channel["DataSource"]:
            if "VpcConfig" not in request and not job.vpc:
                yield Problem(key, "a file system can be reached only from its VPC; add vpc", depends_on=("vpc",))
            if mode != "File":
                yield Problem(key, "a file system needs File mode")
        elif mode == "FastFile" and s3.get("S3DataType") != "S3Prefix":
            yield Problem(key, "FastFile needs an S3Prefix")
        if s3.get("InstanceGroupNames"):
            yield Problem(key, "if one channel names instance groups all must, and ours go to every node; remove them")


def _own_field_problems(request: dict[str, Any], job: Job) -> Iterator[Problem]:
    if "TrainingJobName" in job.sagemaker:
        yield Problem(("TrainingJobName",), "cannot be a raw field, as each run needs its own; use --name")
    for field in _REQUIRED_FIELDS:
        if not _has_field(request, field):
            yield Problem(field, "cannot be removed, as orchestrator needs it")
    for name in (STORE_VARIABLE, MANIFEST_VARIABLE):
        if name in job.env or _has_field(job.sagemaker, ("Environment", name)):
            yield Problem(("Environment", name), "is set by orchestrator, as each run needs its own; remove it")
    for key, count in Counter(tag.get("Key") for tag in request.get("Tags", [])).items():
        if count > 1:
            yield Problem(("Tags",), f"the tag {key} is given twice; keep one")


def _checkpoint_problems(request: dict[str, Any], job: Job) -> Iterator[Problem]:
    sync, config = job.checkpoints.sync, request.get("CheckpointConfig")
    if sync == "sagemaker" and config is None:
        message = "cannot be removed here; to do without it, set checkpoints: {sync: agent} or {sync: off}"
        yield Problem(("CheckpointConfig",), message, depends_on=("checkpoints",))
    elif sync != "sagemaker" and config is not None:
        yield Problem(("CheckpointConfig",), f"turns on SageMaker's sync, but checkpoints.sync is {sync}; drop one")
    elif config and config.get("LocalPath") not in (None, Layout().checkpoints.as_posix()):
        yield Problem(("CheckpointConfig", "LocalPath"), "would leave ${checkpoint_dir} unsaved; remove it")


def _warnings(request: dict[str, Any], job: Job) -> Iterator[str]:
    resources = request["ResourceConfig"]
    for instance in instances_of(job):
        if instance not in instance_types():
            meant = nearest(instance, instance_types())
            hint = f" Did you mean {meant}?" if meant else ""
            yield f"{instance} is not an instance type that this boto3 knows; it is sent as typed.{hint}"
    if resources.get("KeepAlivePeriodInSeconds", 0) > 3600:
        yield "warm_pool is over 1h, which SageMaker's default quota does not allow."
    if job.max_wait and not job.spot:
        yield "max_wait has no effect without spot: true."
    for name, data in job.inputs.items():
        if data.uri and data.mode == "FastFile" and data.uri.count("/") > 2 and not data.uri.endswith("/"):
            yield f"inputs.{name}: FastFile mounts whole folders only, so {data.uri} must be one."


def _in_job_terms(problem: Problem, job: Job) -> Problem:
    """Replace a problem's request field with the job file key that the field came from."""
    field = problem.key
    prefix = next((field[:length] for length in (1, 2) if field[:length] in _JOB_KEYS), None)
    if prefix is None:
        return replace(problem, key=("sagemaker", *field))
    section, rest = _JOB_KEYS[prefix], field[len(prefix) :]
    entries = getattr(job, section)
    if rest and isinstance(entries, dict):
        names = list(entries)
        name = names[rest[0]] if isinstance(rest[0], int) and rest[0] < len(names) else rest[0]
        key: Key = (section, name) if name in entries else ("sagemaker", *field)
    else:
        key = ("sagemaker", *field) if _has_field(job.sagemaker, prefix) else (section,)
    counts_ours = key in (("inputs",), ("env",))
    return replace(problem, key=key, message=problem.message + (", with orchestrator's own" if counts_ours else ""))


def _has_field(tree: Any, field: Key) -> bool:
    return not field or (isinstance(tree, dict) and field[0] in tree and _has_field(tree[field[0]], field[1:]))
