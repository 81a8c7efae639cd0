"""The `docker` command. Going through it honours the user's context, credential helpers and proxies."""

import json
import shutil
import subprocess
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.loglines import plain_text
from orchestrator.contract.progress import Progress

COMMAND_TIMEOUT = 30
_LINES_KEPT = 15


class DockerError(OrchestratorError):
    """A failed `docker` command. `output` is the end of what it printed."""

    def __init__(self, command: str, output: str) -> None:
        super().__init__(f"`docker {command}` failed: {output}")
        self.output = output


@dataclass(frozen=True)
class LocalImage:
    """An image on this machine, as `docker image inspect` describes it."""

    id: str
    platform: str  # such as linux/amd64
    labels: dict[str, str]
    digests: list[str]  # of its manifests in the registries that it went to or came from


def docker_problem(compose: bool = False) -> str | None:
    """Return why Docker cannot be used, with the fix, or None if it can."""
    if not shutil.which("docker"):
        return "Docker is not installed (there is no `docker` on PATH); get it from https://docs.docker.com/get-docker/"
    try:
        docker("version", timeout=COMMAND_TIMEOUT)
    except DockerError as error:
        if "permission denied" in error.output.lower():
            return (
                "you may not use Docker's socket; run `sudo usermod -aG docker $USER` and log in again, "
                "or use rootless Docker"
            )
        return (
            f"the Docker daemon is not running or cannot be reached ({last_line(error.output)}); "
            "start Docker Desktop or run `sudo systemctl start docker`, and check DOCKER_HOST and `docker context ls`"
        )
    if compose and not succeeds("compose", "version"):
        return "`docker compose` is missing; install the plugin from https://docs.docker.com/compose/install/"
    return None


def require_docker(compose: bool = False) -> None:
    if problem := docker_problem(compose):
        raise OrchestratorError(problem)


def docker(
    *arguments: str, stdin: str = "", environment: Mapping[str, str] | None = None, timeout: float | None = None
) -> str:
    """Run a command to its end, and return its stdout."""
    try:
        done = subprocess.run(
            ["docker", *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise DockerError(arguments[0], f"no answer within {timeout:g} s") from None
    if done.returncode:
        raise DockerError(arguments[0], "\n".join((done.stderr or done.stdout).strip().splitlines()[-_LINES_KEPT:]))
    return done.stdout


def succeeds(*arguments: str) -> bool:
    try:
        docker(*arguments, timeout=COMMAND_TIMEOUT)
    except DockerError:
        return False
    return True


def follow(*arguments: str, progress: Progress) -> str:
    """Run a long command, pass each line of its output to `progress`, and return the last lines."""
    recent: deque[str] = deque(maxlen=_LINES_KEPT)
    with subprocess.Popen(
        ["docker", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for raw_line in process.stdout or ():
                if line := plain_text(raw_line.removesuffix("\n")).rstrip():
                    recent.append(line)
                    progress(f"  {line}", 0, None)
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise DockerError(arguments[0], "\n".join(recent))
    return "\n".join(recent)


def local_image(reference: str) -> LocalImage | None:
    try:
        found: dict[str, Any] = json.loads(docker("image", "inspect", "--", reference))[0]
    except DockerError:
        return None
    labels = (found.get("Config") or {}).get("Labels") or {}
    digests = [name.rpartition("@")[2] for name in found.get("RepoDigests") or ()]
    return LocalImage(found["Id"], f"{found['Os']}/{found['Architecture']}", labels, digests)


def last_line(output: str) -> str:
    return output.rpartition("\n")[2].rstrip(".")
