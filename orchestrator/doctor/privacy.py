"""Takes the details of an account and of this machine out of text that is meant for a bug report."""

import getpass
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_PUBLIC_NAMES = ("orchestrator", "sagemaker", "default")  # they identify nobody, and advice needs them
_WORD = r"[^\s\"'`<>()\[\],;]*"
_ENDED = rf"{_WORD}(?<![.:])"  # without the sentence's own full stop
# In this order, as an ARN holds an account's id and a URL holds a path.
_SHAPES = (
    ("arn", rf"\barn:aws{_WORD}(?<!\.)"),
    ("s3 uri", rf"\bs3://{_ENDED}"),
    ("url", rf"\b[a-z][a-z0-9+]*://{_ENDED}"),
    ("address", r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+"),
    ("address", rf"\b[\w.-]+\.(?:amazonaws\.com|internal)\b{_ENDED}"),
    ("address", r"(?<=host=')[^']+|\bip(?:-[0-9]{1,3}){4}\b|(?<![\w.])(?:[0-9]{1,3}\.){3}[0-9]{1,3}\b"),
    ("address", r"(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(?:[0-9a-f]{1,4}:){1,6}:[0-9a-f:]*)(?![\w:])"),
    ("id", r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"),
    ("id", r"\b(?:subnet|sg|vpc|vpce|eni|i|fs)-[0-9a-f]{8,17}\b|\bA[A-Z]{2}A[A-Z0-9]{16,17}\b|[\w+=-]{64,}"),
    ("account", r"(?<![0-9])(?:[0-9]{12}|[0-9]{4}-[0-9]{4}-[0-9]{4})(?![0-9])"),
    # A folder's name may hold spaces. /opt/ml and the like are the same in every job.
    ("path", rf"(?<![\w/>])(?!/(?:opt/ml|dev)/|/tmp\b(?!/))(?:~?/|[A-Z]:\\)(?:\w[\w .-]*[/\\])*\.?\w{_ENDED}"),
)


def hide_shapes(text: str) -> str:
    """Replace what can be recognised by its form alone: ARNs, ids, addresses and paths."""
    for label, pattern in _SHAPES:
        text = re.sub(pattern, f"<{label}>", text)
    return text


def hide(text: str, names: Mapping[str, str]) -> str:
    """Replace private details in text that others wrote. `names` labels each name that no form gives away."""
    text = hide_shapes(text)
    if not (private := [name for name in names if name.lower() not in _PUBLIC_NAMES]):
        return text
    either = "|".join(map(re.escape, sorted(private, key=len, reverse=True)))
    return re.sub(rf"(?<![A-Za-z0-9<])(?:{either})(?![A-Za-z0-9>])", lambda found: f"<{names[found[0]]}>", text)


def names_in(request: Mapping[str, Any]) -> dict[str, str]:
    """Return a label for each private name in a CreateTrainingJob request."""
    image = request["AlgorithmSpecification"]["TrainingImage"]
    uris = [request["OutputDataConfig"]["S3OutputPath"]]
    uris += [channel["DataSource"]["S3DataSource"]["S3Uri"] for channel in request["InputDataConfig"]]
    return {
        **{text: "tag" for tag in request.get("Tags", ()) for text in tag.values() if len(text) > 2},
        **({} if aws_image_name(image) else dict.fromkeys((image, *re.findall(r"/([^:@]+)", image)), "image")),
        **{uri.split("/")[2]: "bucket" for uri in uris},
        request["RoleArn"].rpartition("/")[2]: "role",
    }


def aws_image_name(image: str) -> str | None:
    """Return the repository and tag, if the image is one of AWS's."""
    from orchestrator.job.request.images import ACCOUNTS  # slow to import

    return image.partition("/")[2] if image.partition(".")[0] in ACCOUNTS.values() else None


def names_here() -> dict[str, str]:
    """Return a label for the names of this machine, its user and the AWS profile."""
    return {name: label for name, label in _names_here() if name}


def _names_here() -> Iterator[tuple[str | None, str]]:
    yield os.environ.get("AWS_PROFILE"), "profile"
    yield socket.gethostname(), "address"
    with suppress(OSError, KeyError):  # a container's user may have no name
        yield getpass.getuser(), "user"
