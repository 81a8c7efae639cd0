"""Puts an image in ECR, and gives its URI by digest."""

import re
from dataclasses import dataclass

from orchestrator.aws import ecr
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.stack import stack_outputs
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.progress import Progress
from orchestrator.images.build import AgentOnBase, build_image, image_for_sagemaker, recipe_for
from orchestrator.images.docker import DockerError, LocalImage, docker, follow, last_line, require_docker
from orchestrator.images.registry import ATTEMPTS, error_kind, log_in, with_retries
from orchestrator.job.request.images import default_image
from orchestrator.job.spec.model import Job

DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"

_REPOSITORY = re.compile(r"(?=.{2,256}\Z)[a-z0-9]+(?:[._/-][a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


@dataclass(frozen=True)
class Pushed:
    """The result of a push."""

    uri: str  # by digest
    tag: str
    changed: bool  # False when ECR had the image already
    warnings: list[str]


def push_job_image(
    job: Job | None,
    aws: Aws,
    progress: Progress,
    *,
    image: str | None = None,
    base: str | None = None,
    repository: str | None = None,
    tag: str | None = None,
) -> Pushed:
    """Push `image`, or else build and push the job's. Without a job, that is the agent alone on a base."""
    _check_choices(image, base, repository, tag)
    require_docker()
    built = image_for_sagemaker(image, f"the image {image}") if image else None
    name = _plain_name(job)
    # Before the build, so that missing credentials or permissions cost no time.
    target = ecr.ensure_repository(aws, repository or _default_repository(aws, name, progress))
    if not built:
        recipe = recipe_for(job, aws.region, base) if job else AgentOnBase(base or default_image(aws.region, gpu=True))
        built = build_image(recipe, aws, progress)
    return _push(built, target, tag, name, aws, progress)


def _check_choices(image: str | None, base: str | None, repository: str | None, tag: str | None) -> None:
    if image and base:
        raise UsageError("--image pushes an image as it is and --base builds a new one; give one of them")
    if repository is not None and not _REPOSITORY.fullmatch(repository):
        raise UsageError(
            f"{repository!r} is not a repository's name; use 2 to 256 lower-case letters and digits "
            "with single . _ - or / between them, and no registry or tag"
        )
    if tag is not None and not _TAG.fullmatch(tag):
        raise UsageError(f"{tag!r} is not a tag; use up to 128 letters, digits and . _ -, and start with no . or -")


def _plain_name(job: Job | None) -> str:
    """Return the job's name in a form that is valid both in a repository's name and in a tag."""
    return "-".join(re.findall(r"[a-z0-9]+", job.name.lower()[:64] if job else "")) or "agent"


def _default_repository(aws: Aws, name: str, progress: Progress) -> str:
    """Return the stack's repository, or else one for the job. Creating one of the stack's name would break `setup`."""
    try:
        stack = stack_outputs(aws)
    except AwsError as error:
        if error.kind != "denied":
            raise
        progress("you may not read the stack of `orchestrator setup`, so its repository is not used", 0, None)
        # Studio's role may push only where the name has `sagemaker`. A repository that is in use stays in use.
        return (
            f"orchestrator/{name}" if ecr.has_images(aws, f"orchestrator/{name}") else f"orchestrator/sagemaker/{name}"
        )
    return stack.repository.partition("/")[2] if stack else f"orchestrator/{name}"


def _push(
    image: LocalImage, target: ecr.Repository, given_tag: str | None, name: str, aws: Aws, progress: Progress
) -> Pushed:
    tag = given_tag or f"{name}-{image.id.rpartition(':')[2][:16]}"

    def is_this_image(stored: ecr.StoredImage) -> bool:
        if not given_tag or stored.digest in image.digests:
            return True
        return ecr.configuration_digest(aws, target.name, stored.digest) == image.id

    def attempt() -> str | None:
        log_in(aws, target.host)
        output = follow("push", "--", f"{target.uri}:{tag}", progress=progress)
        # Docker's word, as someone else may have moved the tag by the time that ECR is asked.
        reported = re.search(r"digest: (sha256:[0-9a-f]{64})", output)
        return reported[1] if reported else None

    stored = ecr.find_image(aws, target.name, tag)
    if stored and is_this_image(stored):
        progress(f"{target.uri}:{tag} is up to date", 0, None)
        return _pushed(target, tag, stored, changed=False)
    if stored and target.immutable_tags:
        raise _tag_clash(target, tag)
    docker("tag", image.id, f"{target.uri}:{tag}")
    progress(f"pushing {target.uri}:{tag}", 0, None)
    try:
        digest = with_retries(attempt, progress)
    except DockerError as error:
        # A retry clashes with the attempt before it, if that one succeeded and its response was lost.
        stored = ecr.find_image(aws, target.name, tag) if error_kind(error.output) == "immutable" else None
        if not (stored and is_this_image(stored)):
            raise _explain(error, target, tag) from error
        digest = stored.digest
    stored = ecr.find_image(aws, target.name, digest or tag) or (ecr.StoredImage(digest, None) if digest else None)
    if not stored:
        raise OrchestratorError(f"ECR does not list {target.uri}:{tag} after the push; push it again")
    return _pushed(target, tag, stored, changed=True)


def _pushed(target: ecr.Repository, tag: str, stored: ecr.StoredImage, changed: bool) -> Pushed:
    warnings = []
    if stored.media_type is None:
        warnings.append("ECR did not say what type the image's manifest has, so it was not checked")
    elif stored.media_type != DOCKER_MANIFEST:
        warnings.append(
            f"the image's manifest has the type {stored.media_type}, which SageMaker refuses for hosting and may "
            "refuse for training; build it with `--provenance=false --output type=docker,oci-mediatypes=false`"
        )
    return Pushed(f"{target.uri}@{stored.digest}", tag, changed, warnings)


def _explain(error: DockerError, target: ecr.Repository, tag: str) -> OrchestratorError:
    kind, detail = error_kind(error.output), last_line(error.output)
    if kind == "immutable":
        return _tag_clash(target, tag)
    if kind == "denied":
        return OrchestratorError(
            f"access denied for pushing to {target.uri} ({detail}); attach the submitter policy of "
            "`orchestrator setup`, or ask your administrator to allow ecr:PutImage and the layer uploads"
        )
    if kind == "transient":
        return OrchestratorError(
            f"pushing to {target.uri} failed {ATTEMPTS} times ({detail}); check the network, Docker's proxy settings "
            "and that you may upload layers, then push again: layers that arrived are kept"
        )
    return OrchestratorError(f"pushing to {target.uri} failed ({detail}); fix that and push again")


def _tag_clash(target: ecr.Repository, tag: str) -> OrchestratorError:
    return OrchestratorError(
        f"the tag {tag!r} already names another image in {target.uri}, whose tags are immutable; "
        "choose another --tag, or leave it out to get one that is made from the image's contents"
    )
