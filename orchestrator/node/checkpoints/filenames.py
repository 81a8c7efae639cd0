"""What a file's name says about its part in a checkpoint. Names only group files; none proves a file damaged.

Throughout, `name` is a path within the checkpoint folder, and `pattern` is the job's `resume.from`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from orchestrator.contract.resume import candidate_of

_LOG_SUFFIXES = (".log", ".out", ".err", ".csv", ".tsv", ".jsonl", ".wandb", ".lock")
_LOG_AS_TEXT = re.compile(r"(?:^|[/_.-])(?:logs?|stdout|stderr)(?![a-z])")
# `ckpt_0.pt` may as well be a rank's shard, so that word numbers only folders.
_STEP = re.compile(r"(?:(?:step|epoch|iter(?:ation)?)[-_=.]?|(?:checkpoint|ckpt)[-_=.]?(?=\d+/))(\d+)", re.IGNORECASE)
_PART = re.compile(r"(?:rank|shard|node|part|fold|seed)[-_=.]?\d+", re.IGNORECASE)  # numbers that are no steps
_NUMBER = re.compile("[0-9]+")
_CACHE_SIZE = 1 << 18


class Step(NamedTuple):
    """The numbered checkpoint that a file belongs to."""

    path: str  # its file or folder, as in `fold1/step-20`
    lineage: str  # the same for the checkpoints that follow each other: `fold1/step-#`
    number: tuple[int, ...]
    series: str  # without any number: `fold#/step-#`


@lru_cache(_CACHE_SIZE)
def is_log(name: str) -> bool:
    """Return whether the name is a log's. A log is useful however it ends, and is no sign of progress."""
    is_text_log = name.endswith(".txt") and bool(_LOG_AS_TEXT.search(name))
    return is_text_log or name.endswith(_LOG_SUFFIXES) or "tfevents" in name.rpartition("/")[2]


@lru_cache(_CACHE_SIZE)
def is_sidecar(name: str) -> bool:
    """Return whether this is a log, picture or text, which may be written long before or after the weights."""
    return is_informational(name) or name.endswith((".json", ".txt"))


def is_informational(name: str) -> bool:
    """Return whether this is a sidecar that, unlike JSON or plain text, is never all that a script resumes from."""
    return is_log(name) or name.endswith((".yaml", ".yml", ".png", ".jpg", ".md"))


@lru_cache(_CACHE_SIZE)
def series_of(name: str) -> str:
    """Return the name without its numbers, which counterparts such as step-10/shard0.pt and step-20/shard1.pt share."""
    return _NUMBER.sub("#", name)


@lru_cache(_CACHE_SIZE)
def resume_match(name: str, pattern: str | None) -> str | None:
    """Return the file or folder that `resume.from` matches, if this file is or lies in one."""
    return candidate_of(name, pattern) if pattern else None


@lru_cache(_CACHE_SIZE)
def step_of(name: str, pattern: str | None) -> Step | None:
    """Return the numbered checkpoint that a file belongs to, or None.

    That is a match of `resume.from` that has a number, or else a name such as `epoch=3.ckpt` or `checkpoint-500/`.
    """
    if path := resume_match(name, pattern):
        folder, _, last = path.rpartition("/")
        numbers = _STEP.findall(f"{path}/") or _NUMBER.findall(_PART.sub("", last))
        lineage = _STEP.sub("#", f"{folder}/") + series_of(last)
        return Step(path, lineage, tuple(map(int, numbers)), series_of(path)) if numbers else None
    if not (matches := list(_STEP.finditer(name))):
        return None
    # A folder such as `sft_epoch3/` may only be the experiment's, with the steps inside it.
    innermost = name.rfind("/", 0, matches[-1].start())
    found = next(match for match in matches if match.start() > innermost or _is_entire_folder_name(match))
    path = name[: found.end()] + name[found.end() :].partition("/")[0]
    head, tail = name[: found.start()], name[found.start() : len(path) + 1]
    lineage = head + re.sub(r"\d+\.\d+", "#", _STEP.sub("#", tail)).rstrip("/")  # decimals are metrics
    return Step(path, lineage, tuple(map(int, _STEP.findall(tail))), series_of(path))


def _is_entire_folder_name(found: re.Match[str]) -> bool:
    return f"/{found.string}"[found.start()] == "/" and found.string[found.end() : found.end() + 1] == "/"


def is_checkpoint_log(name: str, pattern: str | None) -> bool:
    """Return whether this is a log that `resume.from` does not name as the checkpoint itself."""
    return is_log(name) and resume_match(name, pattern) != name


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Return whether the name is one of these paths, or lies below one."""
    known = paths if isinstance(paths, set | frozenset | dict) else set(paths)
    while name and name not in known:
        name = name.rpartition("/")[0]
    return bool(name)
