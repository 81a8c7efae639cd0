"""What is made of Docker's answers. A script plays `docker` where the real one cannot be made to give them."""

import base64
import os
from types import SimpleNamespace

import pytest

from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import no_progress
from orchestrator.images.build import AgentOnBase, build_image
from orchestrator.images.docker import DockerError, docker_problem
from orchestrator.images.registry import error_kind, log_in, pull
from orchestrator.job.request.images import default_image
from tests.support.docker import need_docker


class RegionalTokens:
    """Stands in for Aws."""

    def client(self, service, region=None):
        token = base64.b64encode(f"AWS:password-of-{region}".encode()).decode()
        return SimpleNamespace(get_authorization_token=lambda: {"authorizationData": [{"authorizationToken": token}]})


@pytest.fixture
def play_docker(tmp_path, monkeypatch):
    def play(script):
        (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$* <$(cat)" >> "$0.calls"\n{script}\n')
        (tmp_path / "docker").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return tmp_path / "docker.calls"

    return play


def test_no_docker(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Docker is not installed" in docker_problem()


@pytest.mark.heavy
def test_a_stopped_daemon(tmp_path, monkeypatch):
    need_docker()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/s")
    problem = docker_problem()
    assert "daemon is not running" in problem and "systemctl start docker" in problem and "\n" not in problem


def test_a_socket_that_is_not_ours(play_docker):
    play_docker("echo 'permission denied while trying to connect to the Docker daemon socket' >&2; exit 1")
    assert "usermod -aG docker" in docker_problem()


def test_only_a_rehearsal_needs_compose(play_docker):
    play_docker('[ "$1" != compose ]')
    assert docker_problem() is None
    assert "`docker compose` is missing" in docker_problem(compose=True)


@pytest.mark.parametrize("has_buildx", [True, False])
def test_a_build_logs_in_to_its_bases_registry_and_asks_for_a_plain_amd64_image(play_docker, has_buildx):
    image = '[{"Id": "sha256:1", "Os": "linux", "Architecture": "amd64"}]'
    calls = play_docker(f"case $* in *--provenance*) exit {int(not has_buildx)};; esac; echo '{image}'")
    base = default_image("eu-west-1", gpu=True)

    build_image(AgentOnBase(base), RegionalTokens(), no_progress)

    login, _, build, _ = calls.read_text().splitlines()
    assert login == f"login --username AWS --password-stdin {base.partition('/')[0]} <password-of-eu-west-1"
    assert "--platform=linux/amd64" in build and f"BASE_IMAGE={base}" in build
    assert ("--provenance=false" in build) == has_buildx


def test_a_failed_login_does_not_repeat_the_password(play_docker):
    play_docker("echo 'password-of-None was refused' >&2; exit 1")
    with pytest.raises(DockerError, match=r"\*\*\* was refused"):
        log_in(RegionalTokens(), "registry.test")


def test_a_failed_pull_points_to_a_local_image(play_docker):
    play_docker("echo 'manifest unknown'; exit 1")
    with pytest.raises(OrchestratorError, match=r"parts:7 is not on this machine.*manifest unknown.*local: \{image"):
        pull("parts:7", RegionalTokens(), no_progress)


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("0123456789ab: Retrying in 1 second\nEOF", "transient"),
        ('Post "https://registry.test/v2/": net/http: TLS handshake timeout', "transient"),
        ("denied: Your authorization token has expired. Reauthenticate and try again.", "transient"),
        ("received unexpected HTTP status: 502 Bad Gateway", "transient"),
        ("denied: User: a is not authorized to perform: ecr:PutImage on resource: repository/parts", "denied"),
        ("denied: User: a is not authorized to perform: ecr:PutImage on resource: repository/immutable", "denied"),
        ("denied: User: a is not authorized to perform: ecr:PutImage on resource: repository/timeout-eof", "denied"),
        ("unexpected status from HEAD request to https://registry.test/v2/: 403 Forbidden", "denied"),
        ("tag invalid: The image tag 'a' already exists in the 'b' repository and cannot be overwritten", "immutable"),
        ("500000000429: Preparing\nname unknown: The repository with name 'parts' does not exist", "other"),
    ],
)
def test_what_is_worth_a_retry(output, kind):
    assert error_kind(output) == kind


def test_each_line_of_a_pull_is_reported_as_plain_text(play_docker):
    play_docker(r"printf 'a: Waiting\r\033[1ma: Pull complete\033[0m\n\n'; printf 'odd \377' >&2")
    reports = []
    pull("parts:7", RegionalTokens(), lambda *report: reports.append(report))
    lines = ["pulling parts:7", "  a: Waiting", "  a: Pull complete", "  odd \ufffd"]
    assert reports == [(line, 0, None) for line in lines]
