"""Amazon ECR: repositories, images and the password for `docker login`."""

import base64
import json
import re
from dataclasses import dataclass

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError

REGISTRY = re.compile(
    r"(?P<account>[0-9]{12})\.dkr[.-]ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.(?:amazonaws\.com(?:\.cn)?|on\.aws)\b"
)
ANY_REGISTRY = re.compile(r"[0-9]{12}\.dkr[.-]ecr")  # also in partitions whose domains we do not know
_IMAGE_URI = re.compile(rf"{REGISTRY.pattern}/(?P<repository>[^:@]+)(?::(?P<tag>[^@]+))?(?:@(?P<digest>.+))?")


@dataclass(frozen=True)
class Repository:
    """An ECR repository."""

    name: str
    uri: str
    immutable_tags: bool

    @property
    def host(self) -> str:
        return self.uri.partition("/")[0]


@dataclass(frozen=True)
class StoredImage:
    """An image in ECR: the digest and media type of its manifest."""

    digest: str
    media_type: str | None


def image_exists(aws: Aws, uri: str) -> bool | None:
    """Ask the image's own account and region whether it exists. Return None if the URI is not one of ECR's."""
    parts = _IMAGE_URI.fullmatch(uri)
    if not parts:
        return None
    reference = parts["digest"] or parts["tag"] or "latest"
    return find_image(aws, parts["repository"], reference, parts["region"], parts["account"]) is not None


def find_image(
    aws: Aws, repository: str, tag_or_digest: str, region: str | None = None, account: str | None = None
) -> StoredImage | None:
    try:
        found = aws.client("ecr", region).describe_images(
            repositoryName=repository,
            imageIds=[{"imageDigest" if ":" in tag_or_digest else "imageTag": tag_or_digest}],
            **({"registryId": account} if account else {}),
        )["imageDetails"]
    except AwsError as error:
        if error.code in ("ImageNotFoundException", "RepositoryNotFoundException"):
            return None
        raise
    return StoredImage(found[0]["imageDigest"], found[0].get("imageManifestMediaType")) if found else None


def has_images(aws: Aws, repository: str) -> bool:
    try:
        return bool(aws.client("ecr").describe_images(repositoryName=repository, maxResults=1)["imageDetails"])
    except AwsError as error:
        if error.code == "RepositoryNotFoundException" or error.kind == "denied":
            return False
        raise


def configuration_digest(aws: Aws, repository: str, digest: str) -> str | None:
    """Return the digest of the image's config, which Docker's classic image store uses as its id. An index has none."""
    found = aws.client("ecr").batch_get_image(repositoryName=repository, imageIds=[{"imageDigest": digest}])["images"]
    return json.loads(found[0]["imageManifest"]).get("config", {}).get("digest") if found else None


def ensure_repository(aws: Aws, name: str) -> Repository:
    """Return the repository, and create it only if it is missing, so that using one needs no right to create one."""
    try:
        return _describe_repository(aws, name)
    except AwsError as error:
        if error.code != "RepositoryNotFoundException":
            raise
    try:
        aws.client("ecr").create_repository(repositoryName=name)
    except AwsError as error:
        if error.code != "RepositoryAlreadyExistsException":  # another push, or our own retry, was quicker
            raise
    return _describe_repository(aws, name)


def credentials(aws: Aws, host: str) -> tuple[str, str]:
    """Return a user and password for Docker. They serve every registry of the region that the caller may use."""
    parts = REGISTRY.fullmatch(host)
    response = aws.client("ecr", parts["region"] if parts else None).get_authorization_token()
    user, _, password = base64.b64decode(response["authorizationData"][0]["authorizationToken"]).decode().partition(":")
    return user, password


def _describe_repository(aws: Aws, name: str) -> Repository:
    found = aws.client("ecr").describe_repositories(repositoryNames=[name])["repositories"][0]
    return Repository(name, found["repositoryUri"], found.get("imageTagMutability") == "IMMUTABLE")
