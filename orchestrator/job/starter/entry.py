"""Finds how a project's training is started: its command, the Python behind that, and its requirements."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.commands import escape, is_python
from orchestrator.job.checks.script_reader import MAX_BYTES, interpreter_of
from orchestrator.job.project import ProjectError, read_project
from orchestrator.job.requirements import project_path, requirement_lines
from orchestrator.job.text import decode


@dataclass(frozen=True)
class Entry:
    """The start of a project's training."""

    command: list[str]
    python: Path | None  # the script that trains, if it is known
    is_in_src: bool = False
    # If the command is a shell script: the line that starts the Python, and its words after the script's name.
    shell_line: int = 0
    shell_words: list[str] = field(default_factory=list)


def find_script(folder: Path) -> Path:
    """Return the folder's train.py, or else the only one in a package of it."""
    others = [*folder.glob("src/train.py"), *folder.glob("src/*/train.py"), *folder.glob("*/train.py")]
    others = [
        path for path in dict.fromkeys(others) if path.parent.name == "src" or path.with_name("__init__.py").exists()
    ]
    return others[0] if len(others) == 1 and not os.path.lexists(folder / "train.py") else folder / "train.py"


def read_entry(script: Path, source: Path) -> Entry:
    within = script.relative_to(source).as_posix()
    program = escape(within if within.endswith(".py") and not within.startswith("-") else f"./{within}")
    has_src = any(source.glob("src/*/__init__.py")) and not (source / "src/__init__.py").exists()
    if script.suffix == ".py":
        module = _module_name(script, source / "src" if has_src and within.startswith("src/") else source)
        return Entry(["-m", module] if module else [program], script, has_src)
    with script.open("rb") as file:
        content = file.read(MAX_BYTES)
    runner = os.path.basename(next(iter(interpreter_of(content)), "bash" if script.suffix == ".sh" else ""))
    starts_by_itself = content.startswith(b"#!") and os.access(script, os.X_OK)
    before = [] if starts_by_itself else ["python"] if is_python(runner) else [runner] * (runner in ("sh", "bash"))
    if is_python(runner):
        return Entry([*before, program], script, has_src)
    python, line, words = _python_in_shell(decode(content, errors="replace"), [source, script.parent, source / "src"])
    return Entry([*before, program], python, has_src, line, words)


def find_requirements(source: Path) -> tuple[str | None, bool]:
    """Return the file to install, and whether that installs the project itself."""
    for name in ("uv.lock", "requirements.txt", "pyproject.toml"):
        with suppress(ProjectError, OSError):
            if name == "requirements.txt":
                return name, "." in map(project_path, requirement_lines(source / name))
            if (project := read_project(source / name)).requirements or project.projects:
                return name, "." in project.projects
    return None, False


def _module_name(script: Path, root: Path) -> str | None:
    """Return the name of a script in a package, which as a file could not import its own package."""
    parts = script.relative_to(root).with_suffix("").parts
    is_in_package = len(parts) > 1 and (root / parts[0] / "__init__.py").is_file()
    return ".".join(parts) if is_in_package and all(part.isidentifier() for part in parts) else None


def _python_in_shell(text: str, folders: list[Path]) -> tuple[Path | None, int, list[str]]:
    """Return the script that trains, of those that a shell script starts, with its line and its arguments."""
    found = []
    for command in re.finditer(r"(?:\\\r?\n|[^\n])+", text):
        with suppress(ValueError):
            words = shlex.split(re.sub(r"\\\r?\n", " ", command[0]), comments=True)
            for index, word in enumerate(words):
                name = f"{word.replace('.', '/')}.py" if words[index - 1] in ("-m", "--module") else word
                paths = (folder / re.sub(r"^.*[$)}][^/]*/", "", name) for folder in folders if name.endswith(".py"))
                if path := next(filter(os.path.isfile, paths), None):
                    found.append((path, text.count("\n", 0, command.start()) + 1, words[index + 1 :]))
    return max(found, key=lambda one: "train" in one[0].name, default=(None, 0, []))
