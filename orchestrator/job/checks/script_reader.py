"""Find and parse the script that each of a job's steps runs, for the checks in `scripts.py` and `code.py`."""

import ast
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from orchestrator.contract.commands import is_python, parse_train
from orchestrator.job.checks.paths import is_outside
from orchestrator.job.spec.model import Job

MAX_BYTES = 1 << 20

_SHELL_OPTION = re.compile(r"-[euvx]+")


@dataclass(frozen=True)
class Script:
    """The file or module that one step runs, and what runs it."""

    step: str
    name: str  # as typed: a relative path, or a module
    runner: Literal["python", "module", "shell", "executable"]
    arguments: list[str]
    has_shell_options: bool = False  # as in `bash -e run.sh`

    def file_in(self, source: Path | None) -> Path | None:
        """Return the script's path in the source, or None if the source has no such file."""
        is_within = self.runner != "module" and not is_outside(self.name)
        return source / self.name if source and is_within and os.path.isfile(source / self.name) else None


def scripts_of(job: Job) -> list[Script]:
    """Return the script of each step whose words name one by a relative path or as a module."""
    steps = {"prepare": job.prepare, "train": job.train, "finalize": job.finalize}
    return [script for step, words in steps.items() if (script := _script_of(step, words))]


def interpreter_of(content: bytes) -> list[str]:
    """Return the words of a script's #! line, without `env` and its options. Empty if it has none."""
    line = content.partition(b"\n")[0].decode("utf-8-sig", errors="replace")
    words = line[2:].split() if line.startswith("#!") else []
    if words[:1] in (["/usr/bin/env"], ["/bin/env"]):
        return [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return words


def parse_python(content: bytes) -> ast.Module:
    """Parse Python source without printing its warnings. Raises SyntaxError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the node will print them, as for invalid escapes
        try:
            return ast.parse(content)
        except ValueError as error:  # for a NUL byte, before Python 3.11.4
            raise SyntaxError(str(error)) from error
        except (RecursionError, MemoryError):  # too deeply nested to be checked here
            return ast.Module([], [])


def _script_of(step: str, words: list[str]) -> Script | None:
    by_shell = words[:1] in (["bash"], ["sh"])
    rest = words[by_shell:]
    while by_shell and rest and _SHELL_OPTION.fullmatch(rest[0]):
        rest = rest[1:]
    try:
        command = parse_train(rest)
    except ValueError:
        return None
    if command.target.startswith("/") or "$" in command.target or is_python(command.target):
        return None
    if command.kind == "module":
        return Script(step, command.target, "module", command.arguments)
    if by_shell:
        return Script(step, command.target, "shell", command.arguments, has_shell_options=words[1].startswith("-"))
    return Script(step, command.target, "python" if command.kind == "script" else "executable", command.arguments)
