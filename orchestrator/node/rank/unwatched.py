"""Finds the processes of a command that the probe did not reach, and says why."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from orchestrator.node.system.processes import descendants, is_shell, program_of

NO_PYTHON = "no Python process of it has reported, and only those can be watched"


def why_unwatched(pid: int, probed: Collection[int], tree: Mapping[int, list[int]], site_folder: Path) -> str:
    """Return why a likely rank at or below the command's `pid` has no probe, or an empty string if there is none."""
    forks = {
        child
        for probed_pid in probed
        for child in descendants(probed_pid, tree=tree)
        if _read(child, "cmdline") == _read(probed_pid, "cmdline")
    }
    for process in (pid, *descendants(pid, tree=tree)):
        command_line = _read(process, "cmdline")
        if process in probed or not command_line or process in forks:
            continue
        program = program_of(process) or "its program"
        is_python = program.startswith("python")
        is_alone = not probed and (is_python or (process == pid and not is_shell(pid)))
        if is_alone or "/libtorch" in _read(process, "maps"):
            if not is_python:
                return f"{program} is not Python, and only that can be watched"
            return _why_no_probe(program, command_line.split("\0"), _read(process, "environ").split("\0"), site_folder)
    return ""


def _why_no_probe(program: str, words: list[str], variables: list[str], site_folder: Path) -> str:
    if re.fullmatch(r"python(2.*|3\.[0-9])", program):
        return f"{program} is older than Python 3.10"
    for word in words[1:]:
        if not word.startswith("-"):
            break
        if re.fullmatch(r"-[bBdOqsuvx]*[EIS][bBdEIOqsSuvx]*", word):
            return f"python {word} ignores PYTHONPATH or sitecustomize, through which the probe gets in"
    path = next((variable.partition("=")[2] for variable in variables if variable.startswith("PYTHONPATH=")), "")
    if str(site_folder) not in path.split(os.pathsep):
        return "PYTHONPATH was replaced, and the probe gets in through it; add to it, as in PYTHONPATH=$PYTHONPATH:src"
    return "another sitecustomize comes first on PYTHONPATH, or the script has closed the probe's connection"


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
