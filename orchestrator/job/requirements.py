"""Parsing of pip requirements files: their lines, the files that they include, and the paths that they name."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from orchestrator.job.text import read_lines

ARCHIVES = (".whl", ".tar.gz", ".zip")

_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(.+?)(?:\s+-.*)?")
_FIND_LINKS = re.compile(r"(?:-f\s*|--find-links[\s=]+)(.+?)(?:\s+-.*)?")
_PROJECT = re.compile(r"(-e\s*|--editable[\s=]+)?((?:[\w.-]+\s*@\s*)?file:)?(.+?)(?:\[[^]]*\])?(?:\s*;.*|\s+-.*)?")


def requirement_lines(path: Path) -> list[str]:
    """Return a file's lines as pip reads them, with continued lines joined and comments removed."""
    text = "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in read_lines(path)).replace("\\\n", "")
    return [line.strip() for line in text.split("\n") if line.strip()]


def with_includes(path: Path) -> dict[Path, list[str]]:
    """Return the lines of this file and of all that it includes, by file. A missing file is left out."""
    files: dict[Path, list[str]] = {}
    waiting = [path]
    while waiting:
        if (path := Path(os.path.normpath(waiting.pop()))) not in files and os.path.isfile(path):
            files[path] = requirement_lines(path)
            waiting += [path.parent / name for name in map(included_file, files[path]) if name]
    return files


def included_file(line: str) -> str | None:
    """Return the path after `-r` or `-c`, which is relative to the file that has the line."""
    return match[1].strip("\"'") if (match := _INCLUDE.fullmatch(line)) else None


def links_folder(line: str) -> str | None:
    """Return the location after `--find-links`."""
    return match[1].strip("\"'") if (match := _FIND_LINKS.fullmatch(line)) else None


def project_path(line: str) -> str | None:
    """Return the folder or archive that a line installs, relative to where pip runs. None for a package or a URL."""
    if not (match := _PROJECT.fullmatch(line)):
        return None
    is_editable, is_file_url, path = match[1], match[2], match[3].strip("\"'").partition("#")[0]
    if is_file_url:
        return unquote(path.removeprefix("//localhost").removeprefix("//"))
    if path.startswith("-") or re.search(r"[:@]", path):
        return None
    # A bare name is a package, even where the source has a folder of that name.
    return path if is_editable or "/" in path or path.startswith(".") or path.endswith(ARCHIVES) else None
