"""Parsing of a job's steps (`prepare`, `train`, `finalize`) into words, and filling of their placeholders."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

PLACEHOLDERS = {
    "run": "the run's name, which stays the same through restarts and relaunches",
    "hyperparameters_file": "a YAML file of the hyperparameters, with their types",
    "model_dir": "the folder that becomes the model",
    "output_dir": "the folder for other results, kept per node",
    "checkpoint_dir": "the folder that survives restarts and spot interruptions",
    "tensorboard_dir": "the folder that is synced while the job runs; needs `tensorboard: true`",
    "nodes": "the number of nodes",
    "procs_per_node": "the number of ranks on each node",
    "world_size": "the number of ranks in all",
    "local_devices": "this node's GPUs as `0,1,2,3`, or `cpu`",
}
# These become any number of words, so each must be a whole word.
WORD_PLACEHOLDERS = {
    "hyperparameters": "`--key value` for each hyperparameter",
    "hyperparameters:flags": "the same, but true is a bare `--key` and false is left out",
    "hyperparameters:assign": "`key=value` for each hyperparameter",
}

_DOLLAR = re.compile(r"\$\$|\$\{([^${}]*)(\}?)")
_PYTHON = re.compile(r"python(3(\.[0-9]+)?)?")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_LAUNCHER = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(?:run|launch)|accelerate(?:[ -]|\.commands\.)launch"
    r"|deepspeed(?:\.launcher\.\w+)?)(?![\w./-])"
)
_BEFORE_A_PROGRAM = re.compile(
    r"\w+=.*|(.*/)?(python[0-9.]*|env|nohup|time|stdbuf|uv|poetry|bash|sh)|exec|run|then|else|do|-\w{1,2}|\$\{?\w+\}?"
)
_SHELL_OPERATORS = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1", "&")


@dataclass(frozen=True)
class TrainCommand:
    """A parsed `train` step: the script, module or executable that each rank runs, and its arguments."""

    kind: Literal["script", "module", "executable"]
    target: str
    arguments: list[str]
    python_options: list[str]


def split_step(line: str) -> list[str]:
    """Split a command line into words as a shell would. Raises ValueError for what only a shell could run."""
    line = re.sub(r"(?<=\s)\\\s", " ", line)  # a continuation, also one whose newline YAML has folded
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ValueError(f"cannot be split into words ({str(error).lower()}); close the quote") from error
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "_", line, flags=re.DOTALL).split()
    for operator in _SHELL_OPERATORS:
        if operator in unquoted:
            raise ValueError(f"no shell runs a step, so {operator} has no effect; quote it, or use bash -c '...'")
    return words


def is_python(word: str) -> bool:
    """Return whether a step's first word asks for the job's own interpreter."""
    return bool(_PYTHON.fullmatch(word))


def parse_train(words: Sequence[str]) -> TrainCommand:
    """Parse the words of `train`. Raises ValueError for a command that cannot run as a rank."""
    rest = list(words)
    options: list[str] = []
    after_python = bool(rest) and is_python(rest[0])
    if after_python:
        del rest[0]
        while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
            taken = 2 if rest[0] in ("-X", "-W") else 1
            options, rest = options + rest[:taken], rest[taken:]
    if not rest or rest == ["-m"] or (rest[0].startswith("-") and rest[0] != "-m"):
        raise ValueError("names nothing to run; write train.py, -m module, or an executable, then its arguments")
    if rest[0] == "-m":
        command = TrainCommand("module", rest[1], rest[2:], options)
    else:
        is_script = after_python or rest[0].endswith(".py")
        command = TrainCommand("script" if is_script else "executable", rest[0], rest[1:], options)
    program = PurePosixPath(command.target).name
    if program in ("torchrun", *_LAUNCHER_MODULES) or [program, *command.arguments[:1]] == ["accelerate", "launch"]:
        raise ValueError(
            f"orchestrator runs torchrun itself, with this job's nodes and ranks; drop {program} and its options "
            "and keep the script, as in train.py --epochs 3"
        )
    return command


def program_of(words: Sequence[str]) -> str:
    """Return the program that a command runs and its first argument, skipping `env`, `python -m` and the like."""
    start = next((index for index, word in enumerate(words) if not _BEFORE_A_PROGRAM.fullmatch(word)), len(words))
    return " ".join([PurePosixPath(word).name for word in words[start : start + 2]])


def launcher_of(words: Sequence[str]) -> str:
    """Return the launcher that a command runs, such as `torchrun` or `accelerate launch`, or "" if it runs none."""
    return match[1] if (match := _LAUNCHER.match(program_of(words))) else ""


def placeholders_in(word: str) -> list[str]:
    """Return the names within `${...}`. Raises ValueError for a placeholder that is not closed."""
    names = []
    for match in _DOLLAR.finditer(word):
        if match[0] == "$$":
            continue
        if not match[2]:
            raise ValueError(f"{match[0]} is not closed; add the }}, or write $$ for a plain $")
        names.append(match[1])
    return names


def escape(word: str) -> str:
    """Escape each `$`, so that `fill` returns the word unchanged."""
    return word.replace("$", "$$")


def fill(words: Sequence[str], values: Mapping[str, str | list[str]]) -> list[str]:
    """Replace the placeholders in one pass, so that values are not expanded. Raises ValueError for an unknown one."""

    def replace(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        value = values.get(match[1]) if match[2] else None
        if isinstance(value, list):
            raise ValueError(f"{match[0]} becomes several words, so it must stand alone")
        if value is None:
            raise ValueError(f"{match[0]} is not a placeholder of this job; write $$ for a plain $")
        return value

    filled: list[str] = []
    for word in words:
        several = values.get(word[2:-1]) if word.startswith("${") and word.endswith("}") else None
        filled += several if isinstance(several, list) else [_DOLLAR.sub(replace, word)]
    return filled
