"""Checks for requirements that would make pip fail on the node, or leave a package that cannot be imported there."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from orchestrator.contract.layout import SAGEMAKER_ROOT
from orchestrator.contract.names import name_some
from orchestrator.job.checks.paths import how_to_send, is_outside, why_not_on_node
from orchestrator.job.project import ProjectError, is_project_file, read_project
from orchestrator.job.request.build import is_isolated
from orchestrator.job.request.bundle import is_excluded
from orchestrator.job.request.images import has_own_image, is_on_amazon_linux
from orchestrator.job.requirements import ARCHIVES, included_file, links_folder, project_path, with_includes
from orchestrator.job.spec.model import BuiltImage, Job
from orchestrator.job.spec.problems import Problem

_PROJECT_FILES = ("pyproject.toml", "setup.py")
_READ_BY_UV = ("setup.py", "setup.cfg")
_OTHER_FORMATS = {
    **dict.fromkeys(_READ_BY_UV, "name a requirements.txt with the line `-e .`, which installs the project too"),
    "poetry.lock": "run `poetry export -o requirements.txt`, and name that",
    **dict.fromkeys(("Pipfile", "Pipfile.lock"), "run `pipenv requirements > requirements.txt`, and name that"),
    **dict.fromkeys(("environment.yml", "environment.yaml"), "list its packages in a requirements.txt, and name that"),
}
_CONDA_PIN = re.compile(r"\w[\w.-]*\s*=[^=]")
_NAME = re.compile(r"[\w.-]*")
_NEEDS_LIBGL = {
    "opencv-python": "opencv-python-headless",
    "opencv-contrib-python": "opencv-contrib-python-headless",
    "ultralytics": "ultralytics-opencv-headless",
}
_INDEX_VARIABLE = re.compile(r"(PIP|UV)_(INDEX_URL|DEFAULT_INDEX|NO_INDEX|CONFIG_FILE|PROXY)|HTTPS_PROXY|https_proxy")
_INDEX_OPTION = re.compile(r"-i|--(extra-)?index-url")
_BAKE = "bake them in with image: {base: default}"


def requirement_problems(job: Job) -> Iterator[Problem]:
    if not (name := job.requirements):
        return
    if (reason := why_not_on_node(job.source, name)) or not job.source:
        yield _problem(str(reason))
        return
    if is_project_file(name):
        yield from _project_problems(job, job.source, name)
        return
    if fix := _OTHER_FORMATS.get(file_name := PurePosixPath(name).name):
        may_have_only_uv = has_own_image(job) and file_name in _READ_BY_UV
        yield _problem(f"{name} is not a pip requirements file; {fix}", is_certain=not may_have_only_uv)
        return
    with suppress(OSError):  # an unreadable file is reported when the source is packed
        files = with_includes(job.source / name)
        for path, lines in files.items():
            listing = os.path.relpath(path, job.source)
            yield from (problem for line in lines for problem in _line_problems(job, job.source, listing, line))
        lines = [line for file_lines in files.values() for line in file_lines]
        yield from _network_problems(job, lines)
        yield from _libgl_problems(job, lines)


def _problem(message: str, *, is_certain: bool = True) -> Problem:
    return Problem(("requirements",), message, depends_on=("source", "image"), is_certain=is_certain)


def _project_problems(job: Job, source: Path, name: str) -> Iterator[Problem]:
    try:
        project = read_project(source / name)
    except ProjectError as error:
        yield _problem(str(error))
        return
    folder = os.path.dirname(name)
    for path in (os.path.normpath(os.path.join(folder, inner)) for inner in project.projects):
        if reason := _why_no_project(source, path):
            yield _problem(f"{name} needs the project in {path}, but {reason}")
    for file in filter(None, (one.file for one in project.requirements)):
        if reason := why_not_on_node(source, os.path.join(folder, file)):
            yield _problem(f"{name} needs {file}, but {reason}")
    if project.unlocked:
        yield _problem(f"{name} lacks {name_some(project.unlocked)} of pyproject.toml; run `uv lock`", is_certain=False)
    pins = (
        one.line
        for one in project.requirements
        if one.name == "torch" and re.search(r"==|~=|<|@", one.line.partition(";")[0])
    )
    if not project.is_locked and (pin := next(pins, None)):
        message = (
            f"the image's torch is kept, although {name} asks for {pin}; for another, choose an `image` that has it"
        )
        yield _problem(message, is_certain=False)
    lines = [one.line for one in project.requirements if not one.for_torch]
    yield from _network_problems(job, [*lines, *(project.build_requires if project.projects else ())])
    yield from _libgl_problems(job, lines)


def _line_problems(job: Job, source: Path, listing: str, line: str) -> Iterator[Problem]:
    """Yield the problems of one line. `listing` is the file that has it, relative to the source."""
    included, links = included_file(line), links_folder(line)
    target = included or links or project_path(line)
    if _CONDA_PIN.match(line):
        yield _problem(f"{listing} has {line}, which is conda's syntax; pip needs NAME==VERSION")
    if not target or ":" in target or "${" in target:
        return
    beside = os.path.normpath(os.path.join(os.path.dirname(listing), target))
    path = beside if included or (links and os.path.exists(source / beside)) else os.path.normpath(target)
    # Such a path may exist only on the node, in the image or in an input.
    if os.path.isabs(path) or path.startswith("../input/") or (has_own_image(job) and path.startswith("../../")):
        if not (has_own_image(job) or path.startswith((f"{SAGEMAKER_ROOT}/", "../"))):
            message = f"{listing} names {path}, which is a path of this machine; name the package, or a path in source"
            yield _problem(message, is_certain=False)
    elif links:
        if not is_outside(path) and (archive := _ignored_archive(source, path)):
            yield _problem(f"{listing} looks in {path}, but {why_not_on_node(source, archive)}", is_certain=False)
    elif reason := (why_not_on_node if included or path.endswith(ARCHIVES) else _why_no_project)(source, path):
        # A marker may rule the line out on the node.
        yield _problem(f"{listing} has `{line}`, but {reason}", is_certain=";" not in line)


def _ignored_archive(source: Path, folder: str) -> str | None:
    names = sorted(os.listdir(source / folder)) if os.path.isdir(source / folder) else []
    archives = (os.path.normpath(os.path.join(folder, name)) for name in names if name.endswith(ARCHIVES))
    return next((archive for archive in archives if is_excluded(source, archive)), None)


def _why_no_project(source: Path, folder: str) -> str | None:
    if is_outside(folder) or os.path.isfile(source / folder):
        return why_not_on_node(source, folder)
    names = [os.path.normpath(os.path.join(folder, name)) for name in _PROJECT_FILES]
    if not (present := [name for name in names if os.path.isfile(source / name)]):
        return f"there is no pyproject.toml or setup.py in {source / folder}; the path is relative to source"
    if all(is_excluded(source, name) for name in present):
        return f"{present[0]} is ignored, so it would not reach the node; {how_to_send(source, present[0])}"
    return None


def _network_problems(job: Job, lines: list[str]) -> Iterator[Problem]:
    if isinstance(job.image, BuiltImage) or not _needs_network(lines):
        return
    variables = [*job.env, *job.secrets]
    has_own_index = any(re.match(r"-i|--index-url", line) for line in lines) or any(
        map(_INDEX_VARIABLE.fullmatch, variables)
    )
    if is_isolated(job):
        yield _problem(
            "needs a package index, which network_isolation cuts off; put wheels in source and start the file with "
            f"--no-index and --find-links, or {_BAKE}"
        )
    elif has_own_index:
        return
    # pip asks no index for what the image has already, so neither of these is certain.
    elif job.vpc is True:
        message = f"the stack's VPC has no internet, so pip will fail on any package that the image lacks; {_BAKE}"
        yield _problem(message, is_certain=False)
    elif job.vpc or job.sagemaker.get("VpcConfig"):
        message = f"pip can download packages only if the job's subnets have a NAT gateway; if they have none, {_BAKE}"
        yield _problem(message, is_certain=False)


def _needs_network(lines: list[str]) -> bool:
    is_offline = any(line.startswith("--no-index") for line in lines)
    are_local = all(re.match(r"\./|\S+\.whl", line) or included_file(line) for line in lines)
    packages = (line for line in lines if not _INDEX_OPTION.match(line))  # --no-index overrules those options
    return not (is_offline or are_local) or any("://" in line.replace("file://", "") for line in packages)


def _libgl_problems(job: Job, lines: list[str]) -> Iterator[Problem]:
    if not is_on_amazon_linux(job) or re.search("(?i)libgl|headless", " ".join(job.prepare)):
        return
    names = {re.sub(r"[_.]", "-", match[0]).lower() for line in lines if (match := _NAME.match(line))}
    for name in sorted(names & _NEEDS_LIBGL.keys()):
        message = f"with {name}, `import cv2` needs libGL, which AWS's image lacks; use {_NEEDS_LIBGL[name]} instead"
        yield _problem(message, is_certain=False)
