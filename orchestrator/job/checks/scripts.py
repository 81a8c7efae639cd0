"""Checks that the node could start each step's script: that it is sent, is executable, and parses."""

import codecs
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from orchestrator.contract.commands import is_python
from orchestrator.job.checks.paths import why_not_on_node
from orchestrator.job.checks.script_reader import MAX_BYTES, Script, interpreter_of, parse_python, scripts_of
from orchestrator.job.request.images import has_own_image, is_on_amazon_linux
from orchestrator.job.spec.model import Job
from orchestrator.job.spec.problems import Problem

_AMAZON_LINUX_PYTHON = (3, 12)
_IN_AWS_IMAGES = re.compile(r"((/usr)?/bin/)?(sh|bash|perl)|python(3(\.12)?)?|/opt/(venv|conda|ml)/.*|/usr/local/.*")

# A reason with its fix, and whether it is sure to fail the step.
_Defect = tuple[str, bool]


def missing_scripts(job: Job, on: str) -> Iterator[Problem]:
    """Yield a problem for each step whose script would not be on the node."""
    if job.image and not job.source and on != "local":  # they may be in the image
        return
    for script in scripts_of(job):
        is_path = script.runner == "python" or "/" in script.name or script.name.endswith((".sh", ".py"))
        if (
            script.runner == "module"
            or not is_path
            or _may_be_made_by_prepare(job, script)
            or _may_exist_only_on_node(job, script)
        ):
            continue
        if reason := why_not_on_node(job.source, script.name):
            yield Problem((script.step,), reason, depends_on=("source",) if job.source else ("source", "image"))


def script_problems(job: Job) -> Iterator[Problem]:
    """Yield what would keep the scripts that are in the source from starting."""
    for script in scripts_of(job):
        is_prepared = script.step != "prepare" and bool(job.prepare)  # which may fix the script, as chmod does
        names_it = re.compile(rf"(chmod|dos2unix|sed)\b.*({re.escape(PurePosixPath(script.name).name)}|\*)")
        if not (path := script.file_in(job.source)) or (is_prepared and names_it.search(" ".join(job.prepare))):
            continue
        # The node looks for a bare name on PATH first.
        is_bare = script.runner == "executable" and "/" not in script.name
        may_be_another = is_bare and (has_own_image(job) or not script.name.endswith(".sh"))
        with suppress(OSError):  # an unreadable file is reported when the source is packed
            for message, is_certain in _defects(job, script, path):
                is_certain = is_certain and not (is_prepared or may_be_another or _train_may_fix(job, script))
                yield Problem((script.step,), message, depends_on=("source", "image", "prepare"), is_certain=is_certain)


def _may_be_made_by_prepare(job: Job, script: Script) -> bool:
    """Return whether `prepare` names the script's folder, as `git clone URL yolov5` does for `yolov5/train.py`."""
    if script.step == "prepare" or not job.prepare:
        return False
    folders = PurePosixPath(script.name).parts[:-1]
    return bool(folders) and folders[0] in (word.rstrip("/") for word in job.prepare[1:])


def _may_exist_only_on_node(job: Job, script: Script) -> bool:
    """Return whether a script behind a shell's options may be written by an earlier step or be on the image's PATH."""
    follows_a_step = script.step == "finalize" or (script.step == "train" and bool(job.prepare))
    return script.has_shell_options and (follows_a_step or has_own_image(job))


def _train_may_fix(job: Job, script: Script) -> bool:
    """Return whether `train`, or its script, runs chmod or names this script of `finalize`."""
    if script.step != "finalize":
        return False
    texts = [os.fsencode(word) for word in job.train]
    for path in filter(None, (other.file_in(job.source) for other in scripts_of(job) if other.step == "train")):
        with path.open("rb") as file:
            texts.append(file.read(MAX_BYTES))
    return any(b"chmod" in text or os.fsencode(PurePosixPath(script.name).name) in text for text in texts)


def _defects(job: Job, script: Script, path: Path) -> Iterator[_Defect]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield f"{script.name} is UTF-16, which cannot be run; save it as UTF-8", True
        return
    interpreter = interpreter_of(content)
    is_in_python = script.runner == "python" or (
        script.runner == "executable" and bool(interpreter) and is_python(os.path.basename(interpreter[0]))
    )
    if script.runner == "executable":
        if not path.stat().st_mode & 0o100:
            runner = "python" if is_in_python else "bash"
            fix = f"run `chmod +x {shlex.quote(script.name)}`, or write `{runner} {shlex.quote(script.name)}`"
            yield f"{script.name} is not executable; {fix}", True
        if b"\0" not in content:
            yield from _shebang_defects(job, script.name, content, interpreter)
    if not is_in_python:
        yield from _line_ending_defects(script, content)
        return
    if script.runner == "executable" and script.step != "train":  # for `train`, the agent reads the #! line itself
        yield from _line_ending_defects(script, content.partition(b"\n")[0] + b"\n")
    if len(content) < MAX_BYTES and not content.startswith(b"PK") and path.suffix != ".pyc":
        yield from _syntax_defects(job, script.name, content)


def _shebang_defects(job: Job, name: str, content: bytes, interpreter: list[str]) -> Iterator[_Defect]:
    if content.startswith(codecs.BOM_UTF8 + b"#!"):
        yield f"{name} has a byte order mark before its #! line; save it as UTF-8 without a BOM", True
    elif not interpreter:
        yield f"{name} does not say what runs it; make its first line #!/bin/bash or #!/usr/bin/env python3", True
    elif not (has_own_image(job) or _IN_AWS_IMAGES.fullmatch(interpreter[0])):
        fix = "make its first line #!/bin/bash or #!/usr/bin/env python3"
        yield f"{name} is run by {interpreter[0]}, which AWS's image may lack or have without torch; {fix}", False


def _line_ending_defects(script: Script, content: bytes) -> Iterator[_Defect]:
    if b"\r\n" not in content or b"\0" in content:
        return
    # Linux takes the carriage return for a part of the program's name. Elsewhere in a script, it may do no harm.
    breaks_first_line = re.match(rb"#! *(/usr/bin/env +)?[^\s-]\S*\r\n", content) and script.runner == "executable"
    fix = f"save it with LF, and keep it so with `{PurePosixPath(script.name).name} eol=lf` in .gitattributes"
    yield f"{script.name} has Windows line endings (CRLF), which Linux misreads; {fix}", bool(breaks_first_line)


def _syntax_defects(job: Job, name: str, content: bytes) -> Iterator[_Defect]:
    try:
        parse_python(content)
    except SyntaxError as error:
        place = f"{name}:{error.lineno}" if error.lineno else name
        # A newer Python may have new syntax, but indents alike.
        if isinstance(error, IndentationError) or (
            is_on_amazon_linux(job) and sys.version_info >= _AMAZON_LINUX_PYTHON
        ):
            yield f"{place} is not valid Python ({error.msg}); correct it", True
        else:
            version = "{}.{}".format(*sys.version_info)
            yield f"{place} is not valid Python {version} ({error.msg}); correct it, unless the image's is newer", False
