"""Warnings that a job's code needs files which are not sent, or never gets its hyperparameters.

These are guesses from reading the code, so they never refuse a job.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.contract.commands import placeholders_in
from orchestrator.contract.names import name_some
from orchestrator.job.checks.paths import is_outside, why_not_on_node
from orchestrator.job.checks.script_reader import MAX_BYTES, Script, parse_python, scripts_of
from orchestrator.job.request.images import has_own_image
from orchestrator.job.spec.model import Job
from orchestrator.job.spec.problems import Problem

_MAX_MODULES = 50  # read for each step, direct imports first
_READ_ONLY_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py", ".sh")
_READS_ALL = re.compile(r"SM_HPS|SM_TRAINING_ENV|SM_HP_(?![A-Z0-9])|hyperparameters\.json|sagemaker_training")
_ONLY_SHOWS = re.compile(r"(?m)^\s*(#|print\(|echo |log(ger|ging)?\.).*")


def code_problems(job: Job, source: Path, bundle: Mapping[str, Path]) -> Iterator[Problem]:
    """Yield the warnings about the code that the steps run. `bundle` has the files that are sent, by name."""
    texts = [*job.prepare, *job.train, *job.finalize, *job.env.values()]
    for script in scripts_of(job):
        scanner = _ImportScanner(job, source, bundle, script)
        texts += scanner.texts
        messages = [*scanner.messages, *_unsent_argument_files(job, source, bundle, script)]
        yield from (Problem((script.step,), message, is_certain=False) for message in dict.fromkeys(messages))
    texts += _files_named_in(texts, bundle)
    if unused := _unused_hyperparameters(job, _ONLY_SHOWS.sub("", "\n".join(texts))):
        message = (
            f"no step is given {name_some(unused)}; unless the script reads SM_HPS, add ${{hyperparameters}} to train, "
            "which passes each as --key value"
        )
        yield Problem(("hyperparameters",), message, is_certain=False)


class _ImportScanner:
    """Reads a step's script and the source modules that it imports, and lists imports that will fail on the node."""

    def __init__(self, job: Job, source: Path, bundle: Mapping[str, Path], script: Script) -> None:
        self.texts: list[str] = []
        self.messages: list[str] = []
        self._source = source
        self._bundle = bundle
        self._root = "" if script.runner == "module" else os.path.dirname(os.path.normpath(script.name))
        self._may_install = bool(job.requirements or job.prepare or "PYTHONPATH" in job.env or has_own_image(job))
        self._names = [os.path.normpath(script.name)] if script.file_in(source) else []
        if script.runner == "module":
            self._follow("it runs", f"{script.name}.__main__".split("."), self._root)
        for number, name in enumerate(self._names):  # `_read` appends the modules that it finds
            with suppress(OSError, SyntaxError):
                if number < _MAX_MODULES:
                    self._read(name, is_python=name.endswith(".py") or script.runner == "python")

    def _read(self, name: str, *, is_python: bool) -> None:
        with (self._source / name).open("rb") as file:
            content = file.read(MAX_BYTES)
        self.texts.append(content.decode(errors="replace"))
        self._may_install |= b"sys.path" in content
        # Imports within a function, an `if` or a `try` may never run, or be allowed to fail.
        for statement in parse_python(content).body if is_python else ():
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._follow(f"{name} imports", alias.name.split("."), self._root)
            elif isinstance(statement, ast.ImportFrom):
                root = os.path.join(name, *[".."] * statement.level) if statement.level else self._root
                package = statement.module.split(".") if statement.module else []
                for alias in statement.names:
                    self._follow(f"{name} imports", [*package, alias.name], root)

    def _follow(self, who: str, parts: list[str], root: str) -> None:
        """Queue each source file that importing these dotted parts would run, or warn that the node will lack it."""
        stems = [os.path.normpath(os.path.join(root, *parts[:length])) for length in range(1, len(parts) + 1)]
        names = [name for stem in stems if not is_outside(stem) for name in (f"{stem}.py", f"{stem}/__init__.py")]
        for name in (found := [name for name in names if os.path.isfile(self._source / name)]):
            if name not in self._bundle and (reason := why_not_on_node(self._source, name)):
                self.messages.append(f"{who} {parts[0]}, but {reason}")
                return
            if name not in self._names:
                self._names.append(name)
        if not found and not self._may_install and f"src/{parts[0]}/__init__.py" in self._bundle:
            self.messages.append(
                f"{who} {parts[0]}, which Python will not find in src/; "
                'add env: {PYTHONPATH: "src:${env.PYTHONPATH}"}, or requirements: pyproject.toml'
            )


def _unsent_argument_files(job: Job, source: Path, bundle: Mapping[str, Path], script: Script) -> Iterator[str]:
    """Yield a message for each config file or script that `train`'s arguments name and the bundle lacks.

    Arguments of `prepare` and `finalize`, and files that `prepare` names, are skipped: the node may write them.
    """
    for word in script.arguments if script.step == "train" else ():
        name = word.rpartition("=")[2]
        is_here = name.endswith(_READ_ONLY_SUFFIXES) and not os.path.isabs(name) and os.path.isfile(source / name)
        if is_here and os.path.normpath(name) not in bundle and name not in " ".join(job.prepare):
            yield from filter(None, [why_not_on_node(source, name)])


def _files_named_in(texts: list[str], bundle: Mapping[str, Path]) -> list[str]:
    """Return the text of each script that `texts` name, as a shell script names the Python that it starts."""
    words = (os.path.normpath(word) for text in texts for word in re.findall(r"[\w./-]+", text))
    names = dict.fromkeys(word for word in words if word.endswith((".py", ".sh")) and word in bundle)
    contents = []
    for name in list(names)[:_MAX_MODULES]:
        with suppress(OSError), bundle[name].open("rb") as file:
            contents.append(file.read(MAX_BYTES).decode(errors="replace"))
    return contents


def _unused_hyperparameters(job: Job, code: str) -> list[str]:
    words = [*job.prepare, *job.train, *job.finalize, *job.artifacts, *(job.resume.args if job.resume else [])]
    used = {name for word in words for name in placeholders_in(word)}
    if any(name.startswith("hyperparameters") for name in used) or _READS_ALL.search(code):
        return []
    return [
        name
        for name, value in job.hyperparameters.items()
        if value is not None
        and not name.startswith("sagemaker_")
        and f"hp.{name}" not in used
        and not re.search(rf"SM_HP_{re.sub(r'[^A-Z0-9]', '.', name.upper())}\b", code)
    ]
