"""The warning that `train` calls a launcher of its own, such as torchrun. That is a guess, so it refuses nothing."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from orchestrator.contract.commands import launcher_of, program_of
from orchestrator.job.spec.model import Job

_MAX_BYTES = 1 << 18
_BETWEEN_COMMANDS = re.compile(r"[\n;&|(){]|(?<=\w=)[\"']")
_SPANS_NODES = re.compile(r"(--(nnodes|num[_-]machines|num[_-]nodes|hostfile|hosts?)|\s-H)\b(?![= ]+1\b)")
# `launcher: script` does not join the ranks of these across nodes, so the advice for them differs.
_OTHER_LAUNCHER = re.compile(r"(mpirun|mpiexec|horovodrun|srun|(?:fabric|lightning) run)(?![\w./-])")


def launcher_warnings(job: Job) -> Iterator[str]:
    """Yield a warning if a launcher within `train` would start too many ranks, or train each node apart."""
    if job.launcher == "script":
        return
    # The words themselves may be commands, as after `bash -c`.
    texts = [" ".join(job.train), *(word for word in job.train if " " in word)]
    texts += [_shell_text(job.source / word) for word in job.train[:3] if job.source]
    calls = [(_first_call(text, find), text) for find in (launcher_of, _other_launcher_of) for text in texts]
    launcher, text = next((call for call in calls if call[0]), ("", ""))
    if not launcher:
        return
    if job.procs_per_node != 1:
        harm = f"it runs once per rank, so a node with several would start {launcher} several times"
    elif job.nodes > 1 and not _SPANS_NODES.search(text):
        harm = "is given no node count, so each node would train a model of its own"
    else:
        return
    fix = "add `launcher: script` to the job file"
    if _OTHER_LAUNCHER.match(launcher):
        fix = f"drop {launcher} and its options, as orchestrator starts the ranks and sets RANK and WORLD_SIZE"
    yield f"train calls {launcher}, and {harm}; {fix}."


def launcher_in_file(path: Path) -> str:
    """Return the launcher that a shell script calls, or "" if it calls none."""
    return _first_call(_shell_text(path), launcher_of)


def _shell_text(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.suffix != ".py":
            with path.open(errors="replace") as file:
                return file.read(_MAX_BYTES)
    return ""


def _other_launcher_of(words: Sequence[str]) -> str:
    return match[1] if (match := _OTHER_LAUNCHER.match(program_of(words))) else ""


def _first_call(text: str, find: Callable[[Sequence[str]], str]) -> str:
    """Return the first launcher that `find` sees among the commands of a shell script."""
    commands = _BETWEEN_COMMANDS.split(re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " "))
    return next(filter(None, (find(command.split()) for command in commands)), "")
