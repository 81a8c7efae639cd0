"""The package as users install it, with its dependencies borrowed from this environment and no index."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.command import SUMS_RANKS, write_job

pytestmark = pytest.mark.heavy

CHECKOUT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository that holds the working tree, so that what .gitignore hides is missed here too."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(*git, "init", folder)
    git += ["--git-dir", folder / ".git", "--work-tree", CHECKOUT]
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "--no-verify", "-m", "Everything", cwd=CHECKOUT)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(("source", "nodes"), [(wheel, 2), (git_url, 1)])
def test_it_runs_a_job_outside_the_checkout(tmp_path, source, nodes):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    # Plain paths: the .pth files there, one of which points to the checkout, are not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/orchestrator"
    work = write_job(tmp_path / "my wörk", SUMS_RANKS, nodes=nodes).parent
    run(python, *PIP, "install", *OFFLINE, "--ignore-installed", source(tmp_path / "built"), cwd=work)
    assert run(python, "-c", "import orchestrator; print(orchestrator.__file__)", cwd=work).startswith(str(packages))
    # Loading the doctor's job also looks for its script.
    run(python, "-c", "from orchestrator.doctor.running import *; load_job(JOB_FILE, on='sagemaker')", cwd=work)

    arguments = ["job.yaml", "--on", "local", "--name", "installed", "--json"]
    assert json.loads(run(command, "submit", *arguments, cwd=work))["state"] == "completed"
    assert run(command, "logs", "installed", cwd=work).count(f"world_size={nodes} ") == nodes
    run(command, "download", "installed", "results", cwd=work)
    assert (work / "results" / "model" / "total").read_text() == str(sum(range(nodes + 1)))
