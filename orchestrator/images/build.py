"""Builds a job's image: from its own Dockerfile, or from ours on a base."""

import hashlib
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.aws.clients import Aws
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.progress import Progress
from orchestrator.images.docker import DockerError, LocalImage, follow, local_image, succeeds
from orchestrator.images.registry import log_in_to_read
from orchestrator.images.requirements import requirement_files
from orchestrator.job.project import is_project_file, listing_name
from orchestrator.job.request.agent import build_agent
from orchestrator.job.request.images import aws_image
from orchestrator.job.spec.model import BuiltImage, Job

PLATFORM = "linux/amd64"
BASE_LABEL = "orchestrator.base-image"


@dataclass(frozen=True)
class OwnDockerfile:
    """A recipe that builds the job's own Dockerfile."""

    dockerfile: Path
    context: Path


@dataclass(frozen=True)
class AgentOnBase:
    """A recipe that builds container/Dockerfile: the agent and the job's requirements on top of `base`."""

    base: str
    source: Path | None = None
    requirements: str | None = None


Recipe = OwnDockerfile | AgentOnBase


def recipe_for(job: Job, region: str, base: str | None = None) -> Recipe:
    """Choose the job's Dockerfile if it has one, else ours on `base` or on the image that the job would run in."""
    image = job.image
    if isinstance(image, BuiltImage) and image.dockerfile:
        if base:
            raise UsageError("--base does not apply to a job with its own Dockerfile; change its FROM line instead")
        return OwnDockerfile(image.dockerfile, image.context or image.dockerfile.parent)
    if isinstance(image, BuiltImage):
        base = base or image.base
    elif isinstance(image, str) and not base:
        # A job that names the result of an earlier push starts from the same base again, rather than pile up layers.
        base = known.labels.get(BASE_LABEL, image) if (known := local_image(image)) else image
    return AgentOnBase(base or aws_image(job, region), job.source, job.requirements)


def local_name(recipe: Recipe) -> str:
    """Return the local tag of a recipe's image. Each build takes it over from the one before."""
    return "orchestrator-build:" + hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]


def build_image(recipe: Recipe, aws: Aws, progress: Progress) -> LocalImage:
    name = local_name(recipe)
    starts_from = recipe.base if isinstance(recipe, AgentOnBase) else recipe.dockerfile.read_text("utf-8", "replace")
    log_in_to_read(starts_from, aws, progress)
    progress(f"building the image for {PLATFORM}", 0, None)
    with _arguments(recipe) as arguments:
        try:
            follow(*_build_command(), f"--tag={name}", *arguments, progress=progress)
        except DockerError as error:
            raise OrchestratorError(f"the image did not build; {_fix(recipe, error.output)}\n{error.output}") from error
    return image_for_sagemaker(name, "the image that was built")


def image_for_sagemaker(reference: str, called: str) -> LocalImage:
    """Return a local image, and raise unless it is for SageMaker's platform. Errors name it as `called`."""
    image = local_image(reference)
    if not image:
        raise UsageError(f"Docker has no image {reference!r} on this machine; see `docker images`, or pull it first")
    if image.platform != PLATFORM:
        raise OrchestratorError(
            f"{called} is for {image.platform}, and SageMaker's instances need {PLATFORM}; "
            f"build it with `--platform {PLATFORM}` from a base that exists for that platform"
        )
    return image


def our_dockerfile() -> Path:
    in_wheel = Path(__file__).with_name("Dockerfile")
    return in_wheel if in_wheel.exists() else Path(__file__).parents[2] / "container" / "Dockerfile"


def _build_command() -> list[str]:
    """Return the build command, without attestations, which would turn the image into an OCI index.

    A builder too old to make them refuses their flags.
    """
    common = ["build", f"--platform={PLATFORM}"]
    buildkit = [*common, "--provenance=false", "--sbom=false", "--output=type=docker,oci-mediatypes=false"]
    return buildkit if succeeds(*buildkit, "--help") else [*common, "--force-rm"]


@contextmanager
def _arguments(recipe: Recipe) -> Iterator[list[str]]:
    """Yield the recipe's arguments for `docker build`. For our Dockerfile, the context is a temporary folder."""
    if isinstance(recipe, OwnDockerfile):
        yield [f"--file={recipe.dockerfile}", str(recipe.context)]
        return
    listing = recipe.requirements or "requirements.txt"
    listing = listing_name(listing) if is_project_file(listing) else listing
    requirements: dict[str, Path | bytes] = {listing: b""}
    if recipe.source and recipe.requirements:
        requirements |= requirement_files(recipe.source, recipe.requirements)
    with zipfile.ZipFile(io.BytesIO(build_agent())) as agent:
        files = {name: agent.read(name) for name in agent.namelist() if not name.endswith("/")}
    files["Dockerfile"] = our_dockerfile().read_bytes()
    with tempfile.TemporaryDirectory(prefix="orchestrator-build-") as context:
        _fill(Path(context), {**files, **{f"requirements/{name}": file for name, file in requirements.items()}})
        values = {"BASE_IMAGE": recipe.base, "REQUIREMENTS_FOLDER": "requirements", "REQUIREMENTS_FILE": listing}
        yield [*(f"--build-arg={name}={value}" for name, value in values.items()), context]


def _fill(context: Path, files: dict[str, Path | bytes]) -> None:
    for name, content in files.items():
        path = context / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.copyfile(content, path)
    for path in context.rglob("*"):  # modes count in Docker's cache, and the base's user may not be root
        path.chmod(0o755 if path.is_dir() else 0o644)


def _fix(recipe: Recipe, output: str) -> str:
    """Say how to fix a failed build."""
    base = local_image(recipe.base) if isinstance(recipe, AgentOnBase) else None
    if base and base.platform != PLATFORM:
        return f"its base is for {base.platform} on this machine, so choose one that exists for {PLATFORM}"
    if "exec format error" in output:
        return f"this Docker cannot run {PLATFORM} programs, so turn on its emulation or build on an x86-64 machine"
    if "no space left on device" in output.lower():
        return "Docker's disk is full, so free some with `docker system prune`"
    if isinstance(recipe, OwnDockerfile):
        return f"correct {recipe.dockerfile}, going by the end of Docker's output:"
    needs = (
        f"has python3 and pip, and that {recipe.requirements} installs on it" if recipe.requirements else "has python3"
    )
    return f"check that the base {recipe.base} can be pulled and {needs}. The end of Docker's output:"
