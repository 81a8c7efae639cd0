"""Reads what a pyproject.toml or uv.lock asks for, into a listing that `node/scripts/install_project.py` installs.

The node cannot do this itself: Python 3.10 has no TOML reader, and an image need not have uv.
"""

import json
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlsplit

from orchestrator.contract.layout import PROJECT_REQUIREMENTS_FILE
from orchestrator.job.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LISTING_VERSION = 1
# These are built for one release of torch, and an image's torch for its CUDA, NCCL and EFA.
TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")

_NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)")
_MOST_CONDITIONS = 64  # for one package; beyond that, it is simply installed

_Table = dict[str, Any]
_Conditions = set[frozenset[str]]  # a package is needed if all the markers of any one set hold


class ProjectError(ValueError):
    """The file cannot be installed. The message has the cause and the fix."""


@dataclass(frozen=True)
class Requirement:
    """One line for pip."""

    name: str
    line: str
    unpinned: str  # the same without its version
    for_torch: bool = False  # it is part of torch, or needed by nothing else, so an installed torch makes it needless
    options: list[str] = field(default_factory=list)  # lines that say where to find it
    file: str | None = None  # its wheel or archive, if that is in the project


@dataclass(frozen=True)
class Project:
    """All that is to be installed. Paths are relative to the project's folder."""

    requirements: list[Requirement]
    projects: list[str]  # folders that are installed in place
    build_requires: list[str]
    is_locked: bool = False  # the requirements are complete, so nothing is left to resolve
    is_dynamic: bool = False  # only building the project tells what it needs
    unlocked: list[str] = field(default_factory=list)  # names in pyproject.toml that the lock lacks
    oldest_python: list[int] = field(default_factory=list)  # that the locked releases were chosen for

    def listing(self) -> bytes:
        return json.dumps({"version": LISTING_VERSION, "keep": TORCH_PACKAGES, **asdict(self)}, indent=1).encode()


def is_project_file(name: str | None) -> bool:
    return PurePosixPath(name or "").name in ("pyproject.toml", "uv.lock")


def listing_name(requirements: str) -> str:
    """Return the listing's name in the source."""
    return PurePosixPath(os.path.normpath(requirements)).with_name(PROJECT_REQUIREMENTS_FILE).as_posix()


def read_project(path: Path) -> Project:
    """Read a pyproject.toml, or a uv.lock with the pyproject.toml beside it. Raises ProjectError."""
    settings = _read_toml(path.with_name("pyproject.toml"))
    try:
        project = settings.get("project", {})
        own = ["."] if _is_installable(path.parent, settings) else []
        tools = list(settings.get("build-system", {}).get("requires", ["setuptools"]))
        if not isinstance(lines := project.get("dependencies", []), list):
            raise TypeError("dependencies is not a list")
        declared = list(map(_declared, lines))
        if path.name == "uv.lock":
            requirements, folders, locked = _locked(lock := _read_toml(path), _own_indexes(settings))
            oldest = re.match(r"(?:>=|==|~=) ?3\.(\d+)", lock.get("requires-python", ""))
            unlocked = [one.name for one in declared if one.name not in locked]
            return Project(
                requirements,
                [*folders, *own],
                tools,
                is_locked=True,
                unlocked=unlocked,
                oldest_python=[3, int(oldest[1])] if oldest else [],
            )
        is_dynamic = not project or "dependencies" in project.get("dynamic", ())
        if is_dynamic and not own:
            raise ProjectError("pyproject.toml has no [project] with dependencies; add one, or name a requirements.txt")
        elsewhere = map(_normalized, settings.get("tool", {}).get("uv", {}).get("sources", {}))
        if names := sorted({one.name for one in declared if not one.for_torch}.intersection(elsewhere)):
            raise ProjectError(
                f"pip would not take {names[0]} from its [tool.uv.sources]; run `uv lock`, and name uv.lock"
            )
        return Project(declared, own, tools, is_dynamic=is_dynamic)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ProjectError(f"{path.name} is not in the form that its tools write ({error!r}); correct it") from error


def _read_toml(path: Path) -> _Table:
    try:
        return tomllib.loads(decode(path.read_bytes()))
    except OSError as error:
        raise ProjectError(f"{path.name} cannot be read ({error.strerror}); keep it beside the project") from error
    except (ValueError, RecursionError) as error:
        raise ProjectError(f"{path.name} is not valid TOML ({error}); correct it") from error


def _is_installable(folder: Path, settings: _Table) -> bool:
    """Return False for a folder of scripts, which has nothing to install and which setuptools may refuse."""
    if isinstance(chosen := settings.get("tool", {}).get("uv", {}).get("package"), bool):
        return chosen
    if settings.get("tool", {}).get("poetry", {}).get("package-mode") is False:
        return False
    has_layout = any(folder.glob("src/*/__init__.py")) or (folder / "setup.py").is_file()
    return "build-system" in settings or has_layout


def _declared(line: str) -> Requirement:
    if not (match := _NAME.match(line)):
        raise ProjectError(f"pyproject.toml has the dependency {line!r}, which names no package; correct it")
    name, marker = _normalized(match[1]), line.partition(";")[2].strip()
    return Requirement(name, line.strip(), _with_marker(name, marker), for_torch=name in TORCH_PACKAGES)


def _own_indexes(settings: _Table) -> set[str]:
    """Return the indexes that the project names. Any other in a lock was its author's default, as the node's is now."""
    uv = settings.get("tool", {}).get("uv", {})
    urls = [*(index["url"] for index in uv.get("index", ())), uv.get("index-url", ""), *uv.get("extra-index-url", ())]
    return {url.rstrip("/") for url in urls}


def _locked(lock: _Table, indexes: set[str]) -> tuple[list[Requirement], list[str], set[str]]:
    """Return the pins and the other folders that the project needs without its extras and groups, and its own names."""
    if lock["version"] != 1:
        raise ProjectError("uv.lock has a newer format; run `uv export -o requirements.txt`, and name that")
    packages: list[_Table] = lock["package"]
    roots = [number for number, package in enumerate(packages) if _folder_of(package) == "."]
    members = lock.get("manifest", {}).get("members", ())  # of a workspace, which need not be a project itself
    if not (roots := roots or [number for number, package in enumerate(packages) if package["name"] in members]):
        raise ProjectError("uv.lock has no project in its own folder; name a member's pyproject.toml")
    needed = _needed(packages, roots, lambda name: True)
    without_torch = _needed(packages, roots, lambda name: name not in TORCH_PACKAGES)
    requirements, folders = [], []
    for number, conditions in needed.items():
        package = packages[number]
        if folder := _folder_of(package):
            folders += [folder] if folder != "." and "virtual" not in package["source"] else []
            continue
        for_torch = number not in without_torch or _is_torchs_cuda(packages, package["name"])
        requirements.append(_pin(package, _marker(conditions), for_torch, indexes))
    return requirements, folders, {edge["name"] for edge in packages[roots[0]].get("dependencies", ())}


def _is_torchs_cuda(packages: list[_Table], name: str) -> bool:
    """Return whether this is a CUDA library that torch pins, so that another release of it could break torch."""
    torches = (package for package in packages if package["name"] == "torch")
    is_pinned = any(edge["name"] == name for torch in torches for edge in torch.get("dependencies", ()))
    return is_pinned and name.startswith(("nvidia-", "cuda-", "triton"))


def _needed(packages: list[_Table], roots: list[int], may_enter: Callable[[str], bool]) -> dict[int, _Conditions]:
    """Follow the lock's dependencies from the roots, and return when each package is needed, by its number."""
    by_name = defaultdict(list)
    for number, package in enumerate(packages):
        by_name[package["name"]].append(number)
    reached: dict[tuple[int, str], _Conditions] = defaultdict(set)
    waiting: list[tuple[int, str, frozenset[str]]] = [(root, "", frozenset()) for root in roots]
    for number, extra, markers in waiting:
        known = reached[number, extra]
        if any(other <= markers for other in known):
            continue
        known.add(markers := markers if len(known) < _MOST_CONDITIONS else frozenset())
        package = packages[number]
        edges = package.get("optional-dependencies", {}).get(extra) if extra else package.get("dependencies")
        for edge in filter(lambda edge: may_enter(edge["name"]), edges or ()):
            further = markers.union(filter(None, [edge.get("marker")]))
            for target in _targets(packages, by_name[edge["name"]], edge):
                waiting += [(target, wanted, further) for wanted in ("", *edge.get("extra", ()))]
    return {number: conditions for (number, extra), conditions in reached.items() if not extra}


def _targets(packages: list[_Table], candidates: list[int], edge: _Table) -> Iterator[int]:
    """Yield the package that a dependency means. It gives a version and a source only if the lock has several."""
    for number in candidates:
        if all(edge[key] == packages[number].get(key) for key in ("version", "source") if key in edge):
            yield number


def _marker(conditions: _Conditions) -> str:
    if frozenset() in conditions:
        return ""
    return " or ".join(sorted(" and ".join(f"({marker})" for marker in sorted(markers)) for markers in conditions))


def _pin(package: _Table, marker: str, for_torch: bool, indexes: set[str]) -> Requirement:
    name, source, options, file = package["name"], package["source"], [], None
    if "git" in source:
        address = urlsplit(source["git"])
        inner = "".join(f"#subdirectory={folder}" for folder in parse_qs(address.query).get("subdirectory", ()))
        line = f"{name} @ git+{address.scheme}://{address.netloc}{address.path}@{address.fragment}{inner}"
    elif "url" in source:
        line = f"{name} @ {source['url']}"
    elif "path" in source:
        line = os.path.join(".", file := source["path"])
    else:
        line, registry = f"{name}=={package['version']}", source["registry"]
        if "://" not in registry or registry.rstrip("/") in indexes:
            options = [f"{'--extra-index-url' if '://' in registry else '--find-links'} {shlex.quote(registry)}"]
    return Requirement(name, _with_marker(line, marker), _with_marker(name, marker), for_torch, options, file)


def _folder_of(package: _Table) -> str | None:
    source = package["source"]
    return source.get("editable") or source.get("virtual") or source.get("directory") or None


def _with_marker(line: str, marker: str) -> str:
    return f"{line} ; {marker}" if marker else line


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
