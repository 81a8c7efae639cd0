"""Logging in to a registry, pulling from it, and retrying Docker's transient errors."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

import tenacity

from orchestrator.aws import ecr
from orchestrator.aws.clients import Aws
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.images.docker import DockerError, docker, follow, last_line

DockerErrorKind = Literal["immutable", "transient", "denied", "other"]

Result = TypeVar("Result")

ATTEMPTS = 4

# In order. An expired token is transient, as each attempt logs in again.
_ERROR_PATTERNS: dict[DockerErrorKind, str] = {
    "immutable": r"cannot be overwritten|is immutable",
    "denied": r"^(?!.*token has expired).*(denied|unauthorized|forbidden|not authorized|no basic auth credentials)",
    "transient": r"token has expired|toomanyrequests|\b(429|50[0234]) [a-z]|timeout|timed out|deadline exceeded|\beof\b"
    r"|connection (reset|refused)|broken pipe|closed network connection|temporary failure|service unavailable",
}


def error_kind(output: str) -> DockerErrorKind:
    return next(
        (kind for kind, pattern in _ERROR_PATTERNS.items() if re.search(pattern, last_line(output), re.I)), "other"
    )


def log_in(aws: Aws, host: str) -> None:
    user, password = ecr.credentials(aws, host)
    try:
        docker("login", "--username", user, "--password-stdin", host, stdin=password)
    except DockerError as error:
        if "not implemented" not in error.output:  # Amazon's credential helper stores nothing, and needs no login
            raise DockerError("login", error.output.replace(password, "***")) from None


def log_in_to_read(text: str, aws: Aws, progress: Progress) -> None:
    """Log in to each ECR registry that the text names.

    A failure is only reported, as Docker may have the image already, or a credential helper.
    """
    for host in sorted({match[0] for match in ecr.REGISTRY.finditer(text)}):
        try:
            with_retries(partial(log_in, aws, host), progress)
        except OrchestratorError as error:
            progress(f"going on without a login to {host}: {error}", 0, None)


def pull(reference: str, aws: Aws, progress: Progress) -> None:
    log_in_to_read(reference, aws, progress)
    progress(f"pulling {reference}", 0, None)
    try:
        with_retries(lambda: follow("pull", "--", reference, progress=progress), progress)
    except DockerError as error:
        raise OrchestratorError(
            f"the image {reference} is not on this machine and could not be pulled ({last_line(error.output)}); "
            "check its name and your login, or name an image of this machine under `local: {image: ...}`"
        ) from error


def with_retries(action: Callable[[], Result], progress: Progress) -> Result:
    """Call `action`, and again with backoff while it raises a transient DockerError."""

    def announce(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        progress(f"trying again after: {last_line(str(error))}", 0, None)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, DockerError) and error_kind(error.output) == "transient"
        ),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=1, max=15),
        before_sleep=announce,
        reraise=True,
    )(action)
