"""What is read from a pyproject.toml and a uv.lock, and what the node's installer makes of it."""

import io
import json
import re
import runpy
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from orchestrator.job.project import read_project
from orchestrator.job.request.agent import INSTALLER
from tests.support.jobs import mistakes, submission_of, write_files, write_job

PYPROJECT = """
[project]
name = "acme"
dependencies = ["Torch>=2.9", "lib[fast]", "tools"]
[build-system]
requires = ["hatchling"]
[[tool.uv.index]]
url = "https://own.example/simple/"
"""
LOCK = """
version = 1
[[package]]
name = "acme"
source = { editable = "." }
dependencies = [
    { name = "lib", extra = ["fast"] },
    { name = "tools", marker = "sys_platform == 'linux'" },
    { name = "torch" },
    { name = "torchvision" },
]
[package.dev-dependencies]
dev = [{ name = "pytest" }]
[[package]]
name = "lib"
version = "1"
source = { registry = "https://own.example/simple" }
dependencies = [
    { name = "nvidia-nccl" },
    { name = "numpy", version = "1", marker = "python_version < '3.11'" },
    { name = "numpy", version = "2", marker = "python_version >= '3.11'" },
]
[package.optional-dependencies]
fast = [{ name = "speed" }]
slow = [{ name = "pytest" }]
[[package]]
name = "tools"
version = "1"
source = { git = "https://git.example/tools.git?subdirectory=py&rev=main#abc" }
dependencies = [{ name = "speed", marker = "os_name == 'nt'" }, { name = "tools" }]
[[package]]
name = "torch"
version = "2.9.0"
source = { registry = "https://default.example" }
dependencies = [{ name = "nvidia-nccl" }, { name = "sympy" }]
""" + "".join(
    f'[[package]]\nname = "{name}"\nversion = "{version}"\nsource = {{ registry = "https://default.example" }}\n'
    for name, version in re.findall(
        r"(\S+)=(.)", "numpy=1 numpy=2 speed=3 pytest=4 sympy=5 nvidia-nccl=6 torchvision=7"
    )
)
PINS = [
    "--extra-index-url https://own.example/simple",
    "lib==1",
    "numpy==1 ; (python_version < '3.11')",
    "numpy==2 ; (python_version >= '3.11')",
    "speed==3",
    "tools @ git+https://git.example/tools.git@abc#subdirectory=py ; (sys_platform == 'linux')",
]


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """Runs the installer in an environment with these packages, and gives pip's options and lines for each call."""
    write_files(tmp_path, {"pyproject.toml": PYPROJECT, "uv.lock": LOCK})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SETUPTOOLS_SCM_PRETEND_VERSION", "1")

    def installs(file, **installed):
        calls = []

        def version(name):
            if name not in installed:
                raise metadata.PackageNotFoundError(name)
            return installed[name]

        def pip(command):
            words = command[command.index("--quiet") + 1 :]
            calls.append(
                [sorted(Path(word).read_text().splitlines()) if word.endswith(".txt") else word for word in words]
            )

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(subprocess, "call", pip)
        (tmp_path / "listing.json").write_bytes(read_project(tmp_path / file).listing())
        runpy.run_path(str(INSTALLER))["main"](str(tmp_path / "listing.json"))
        return calls

    return installs


def test_a_lock_gives_its_pins_but_neither_torch_nor_what_only_torch_or_a_developer_needs(installs, tmp_path):
    assert installs("uv.lock", torch="2.13.0+cu130") == [
        ["--no-deps", "-r", PINS],
        ["-c", ["torch==2.13.0+cu130"], "-r", ["torch", "torchvision"]],
        ["--no-deps", "--ignore-requires-python", "--editable", str(tmp_path)],
    ]


def test_where_there_is_no_torch_the_locks_own_is_installed(installs):
    assert installs("uv.lock")[0][2] == sorted([*PINS, "torch==2.9.0", "torchvision==7", "sympy==5", "nvidia-nccl==6"])


def test_a_pyprojects_dependencies_are_resolved_around_the_installed_torch(installs):
    first = installs("pyproject.toml", torch="2.2.0", torchvision="0.17")[0]
    assert first == ["-c", ["torch==2.2.0", "torchvision==0.17"], "-r", ["lib[fast]", "tools", "torch"]]


def test_the_listing_travels_beside_the_file_however_that_was_saved(tmp_path):
    job = write_job(tmp_path, "requirements: app/pyproject.toml")
    write_files(tmp_path, {"src/app/pyproject.toml": ""})
    (tmp_path / "src/app/pyproject.toml").write_text('[project]\r\ndependencies = ["torch==2.1"]', encoding="utf-8-sig")
    submission = submission_of(job)
    with tarfile.open(fileobj=io.BytesIO(submission.uploads[2].files["source.tar.gz"])) as archive:
        listing = json.load(archive.extractfile("app/.orchestrator-requirements.json"))
    assert (listing["projects"], listing["requirements"][0]["line"]) == ([], "torch==2.1")
    [warning] = submission.warnings
    assert "the image's torch is kept" in warning


@pytest.mark.parametrize(
    ("file", "files", "message"),
    [
        ("pyproject.toml", {"pyproject.toml": "[project"}, "not valid TOML"),
        ("pyproject.toml", {"pyproject.toml": "[tool.ruff]"}, "has no [project]"),
        ("pyproject.toml", {"pyproject.toml": "[project]\ndependencies = 3"}, "not in the form"),
        ("pyproject.toml", {"pyproject.toml": '[project]\ndependencies = "numpy"'}, "not in the form"),
        ("pyproject.toml", {"pyproject.toml": PYPROJECT + "[tool.uv.sources]\ntools = {git = 'x'}"}, "name uv.lock"),
        ("uv.lock", {"uv.lock": LOCK}, "pyproject.toml cannot be read"),
        ("uv.lock", {"uv.lock": "version = 2", "pyproject.toml": PYPROJECT}, "newer format"),
        (
            "uv.lock",
            {"uv.lock": LOCK.replace('git = "https', 'editable = "../tools", x = "'), "pyproject.toml": PYPROJECT},
            "outside source",
        ),
    ],
)
def test_what_cannot_be_installed_is_refused_before_it_costs_anything(tmp_path, file, files, message):
    job = write_job(tmp_path, f"requirements: {file}")
    write_files(tmp_path / "src", files)
    [line] = mistakes(job)
    assert message in line


def test_a_workspace_that_is_no_project_itself_has_its_members_installed(tmp_path):
    lock = 'version = 1\nrequires-python = ">=3.12"\nmanifest.members = ["a"]\npackage = [\n'
    lock += '{name = "a", source = {editable = "packages/a"}, dependencies = [{name = "b"}]},\n'
    lock += '{name = "b", version = "1", source = {registry = "https://example.com"}}]'
    write_files(tmp_path, {"pyproject.toml": "[tool.uv.workspace]", "uv.lock": lock})
    project = read_project(tmp_path / "uv.lock")
    assert ([one.line for one in project.requirements], project.projects) == (["b==1"], ["packages/a"])
    assert project.oldest_python == [3, 12]
