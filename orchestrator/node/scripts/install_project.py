"""Installs what the client read from a pyproject.toml or uv.lock, and keeps the torch that is installed already.

python install_project.py LISTING [--without-project] [--keep-build-tools]. `job/project.py` writes the listing. This
runs on the node, in the build of an image, and for the cached environment of a local run.
"""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# In an image that was built for the job: the wheels that build its project, for a node without an index.
BUILD_TOOLS = Path("/opt/orchestrator/requirements/build-tools")

_HAS_PIP = bool(importlib.util.find_spec("pip")) or not shutil.which("uv")


def main(path: str, *options: str) -> None:
    listing = json.loads(Path(path).read_bytes())
    os.chdir(Path(path).parent)
    kept = {name: version for name in listing["keep"] if (version := _installed_version(name))}
    pinned: list[str] = []
    resolved: list[str] = []
    for entry in listing["requirements"]:
        if not (entry["for_torch"] and "torch" in kept):
            (pinned if listing["is_locked"] else resolved).extend([*entry["options"], entry["line"]])
        elif entry["name"] in listing["keep"]:  # pip finds the release that goes with this torch
            resolved.append(entry["unpinned"])
            _say_if_kept(entry, kept)
    with tempfile.TemporaryDirectory() as scratch:
        constraints = ["-c", _write(scratch, "constraints.txt", [f"{name}=={one}" for name, one in kept.items()])]
        if pinned and not _install("--no-deps", "-r", _write(scratch, "pinned.txt", pinned), may_fail=True):
            sys.exit(_why_not_installable(listing["oldest_python"]))
        if resolved:
            _install(*constraints, "-r", _write(scratch, "resolved.txt", resolved))
        if "--keep-build-tools" in options and listing["projects"] and listing["build_requires"] and _HAS_PIP:
            # Hatchling and older setuptools ask for the last two only once they run.
            _run("wheel", "--wheel-dir", str(BUILD_TOOLS), *listing["build_requires"], "editables", "wheel")
        if "--without-project" not in options:
            for project in listing["projects"]:
                _install_project(project, constraints if listing["is_dynamic"] else ["--no-deps"])


def _why_not_installable(oldest_python: list[int]) -> str | int:
    if list(sys.version_info[:2]) >= oldest_python:
        return 1
    return (
        f"ERROR: uv.lock is for Python 3.{oldest_python[1]} and later, and this is 3.{sys.version_info[1]}; "
        "lower requires-python and run `uv lock`, or choose another image"
    )


def _say_if_kept(entry: dict[str, Any], kept: dict[str, str]) -> None:
    if entry["name"] in kept and entry["line"] != entry["unpinned"]:
        print(f"keeping {entry['name']} {kept[entry['name']]} for {entry['line']}", flush=True)


def _install_project(folder: str, options: list[str]) -> None:
    """Install it in place, so that tracebacks name the user's own files."""
    os.environ.setdefault("SETUPTOOLS_SCM_PRETEND_VERSION", "0.0.0")  # the source has no .git to take a version from
    arguments = [*options, *["--ignore-requires-python"] * _HAS_PIP, "--editable", os.path.abspath(folder)]
    if not (BUILD_TOOLS.is_dir() and _install("--no-index", f"--find-links={BUILD_TOOLS}", *arguments, may_fail=True)):
        _install(*arguments)


def _install(*arguments: str, may_fail: bool = False) -> bool:
    return _run("install", *arguments, may_fail=may_fail)


def _run(verb: str, *arguments: str, may_fail: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", verb, "--disable-pip-version-check", "--no-input", "--quiet"]
    if not _HAS_PIP:
        command = ["uv", "pip", verb, "--python", sys.executable]
    if (exit_code := subprocess.call([*command, *arguments])) and not may_fail:
        sys.exit(exit_code)
    return not exit_code


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _write(folder: str, name: str, lines: list[str]) -> str:
    path = Path(folder, name)
    path.write_text("".join(f"{line}\n" for line in dict.fromkeys(lines)), encoding="utf-8")
    return str(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
