"""Mistakes that no single key shows: placeholders, keys that exclude each other, and SageMaker's limits."""

from collections.abc import Iterator

from orchestrator.contract.commands import PLACEHOLDERS, WORD_PLACEHOLDERS, placeholders_in
from orchestrator.contract.layout import OWN_CHANNELS, SOURCE_CHANNEL
from orchestrator.job.checks.request import check_request
from orchestrator.job.request.build import build_request, instances_of
from orchestrator.job.request.images import may_bring_own_torch, why_image_cannot_run
from orchestrator.job.request.submission import Target
from orchestrator.job.spec.model import Job
from orchestrator.job.spec.problems import Key, Problem, nearest

_ANY_TARGET = Target("us-east-1", "arn:aws:iam::123456789012:role/any", "any", "any", ("subnet-0",), ("sg-0",))


def key_problems(job: Job, on: str) -> Iterator[Problem]:
    yield from _placeholder_problems(job)
    has_instances = job.instance or {"InstanceType", "InstanceGroups", "InstancePreferences"} & _raw_resources(job)
    if on == "sagemaker" and not has_instances:
        message = "is required on SageMaker; add one such as ml.g5.xlarge, or rehearse with --on local"
        yield Problem(("instance",), message, assumes=("instance",))
    for instance in instances_of(job) if on == "sagemaker" else ():
        if (reason := why_image_cannot_run(job, instance)) and not may_bring_own_torch(job, instance):
            key = ("instance",) if instance in job.instance else ("sagemaker", "ResourceConfig")
            yield Problem(key, reason, assumes=("image",))
    if job.secrets and is_isolated(job):
        yield Problem(("secrets",), "cannot be read under network_isolation, which cuts nodes off from AWS; drop one")
    if job.checkpoints.sync == "agent" and is_isolated(job):
        message = "agent cannot reach S3 under network_isolation, which cuts nodes off from AWS; use sagemaker"
        yield Problem(("checkpoints", "sync"), message)
    for name in job.secrets.keys() & job.env.keys():
        yield Problem(("env", name), "is also under secrets; keep one of the two")
    if job.resume and (job.resume.pattern[:1] in ("", "/") or "${" in job.resume.pattern or ".." in job.resume.pattern):
        yield Problem(("resume", "from"), "must be a glob relative to the checkpoint folder, such as last*.pt")
    if "" in job.artifacts:
        yield Problem(("artifacts",), "has an empty entry; remove it")


def request_problems(job: Job) -> list[Problem]:
    """What SageMaker would refuse, whatever the account, found before anything is built or uploaded."""
    channels = [channel for channel in OWN_CHANNELS if job.source or channel != SOURCE_CHANNEL]
    channels += [name for name, data in job.inputs.items() if data.folder]
    request = build_request(job, _ANY_TARGET, "any", "any", dict.fromkeys(channels, "s3://any/any/"))
    return check_request(request, job).problems


def is_isolated(job: Job) -> bool:
    return str(job.sagemaker.get("EnableNetworkIsolation", job.network_isolation)).lower() == "true"


def _raw_resources(job: Job) -> set[str]:
    resources = job.sagemaker.get("ResourceConfig")
    return set(resources) if isinstance(resources, dict) else set()


def _placeholder_problems(job: Job) -> Iterator[Problem]:
    known = {*PLACEHOLDERS, *(f"inputs.{name}" for name in job.inputs)}
    known |= {f"hp.{name}" for name, value in job.hyperparameters.items() if value is not None}
    in_steps = known | set(WORD_PLACEHOLDERS)
    places: list[tuple[Key, list[str], set[str]]] = [
        (("prepare",), job.prepare, in_steps),
        (("train",), job.train, in_steps),
        (("finalize",), job.finalize, in_steps),
        (("artifacts",), job.artifacts, known),
        (("resume", "args"), job.resume.args if job.resume else [], in_steps | {"checkpoint"}),
    ]
    for key, words, allowed in places:
        for word in dict.fromkeys(words):
            try:
                names = placeholders_in(word)
            except ValueError as error:
                yield Problem(key, str(error))
                continue
            for name in dict.fromkeys(names):
                if name not in allowed:
                    section = {"inputs": "inputs", "hp": "hyperparameters"}.get(name.partition(".")[0])
                    yield Problem(key, _unknown(name, allowed, job), assumes=(section,) if section else ())
                elif name in WORD_PLACEHOLDERS and word != f"${{{name}}}":
                    yield Problem(key, f"${{{name}}} becomes several words, so it must stand alone")


def _unknown(name: str, allowed: set[str], job: Job) -> str:
    if name == "checkpoint":
        return "${checkpoint} is known only in resume.args; did you mean ${checkpoint_dir}?"
    if name.startswith("hp.") and name[3:] in job.hyperparameters:
        return f"${{{name}}} has no value, as that hyperparameter is null; give it one"
    meant = nearest(name, allowed)
    advice = f"did you mean ${{{meant}}}?" if meant else "write $$ for a plain $"
    return f"unknown placeholder ${{{name}}}; {advice}"
