"""Mistakes in a job, and the messages that say where each one was typed."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.contract.errors import UsageError
from orchestrator.contract.loglines import plain_text
from orchestrator.contract.verdict import shorten

Key = tuple[str | int, ...]  # the path to a value, such as ("inputs", "train", "mode")

MAX_SHOWN = 50


@dataclass(frozen=True)
class Problem:
    """One mistake in a job: the key that has it, and a message with the cause and the fix."""

    key: Key
    message: str
    line: int | None = None  # given only where the key does not determine it
    depends_on: tuple[str, ...] = ()  # other top-level keys; if one of them is wrong, this may be just a consequence
    is_certain: bool = True  # if not, the job may work, so it gets only a warning

    def as_warning(self) -> str:
        return plain_text(f"{format_key(self.key)}: {self.message}.")


@dataclass
class Origins:
    """The file and line, or the `--set`, that each of a job's keys came from. Jobs are compared without it."""

    file: str = field(default="the job", compare=False)
    lines: dict[Key, int] = field(default_factory=dict, compare=False)
    overridden: set[Key] = field(default_factory=set, compare=False)

    def error(self, problems: Iterable[Problem]) -> UsageError:
        """Return an error with one line for each problem, in the file's order."""
        located = sorted(dict.fromkeys(map(self._locate, problems)), key=lambda pair: pair[0])
        lines = [text for _, text in located[:MAX_SHOWN]]
        if len(located) > MAX_SHOWN:
            lines.append(f"... and {len(located) - MAX_SHOWN} more")
        if len(located) > 1:
            lines.insert(0, f"{len(located)} mistakes in {self.file}:")
        return UsageError("\n".join(lines))

    def _locate(self, problem: Problem) -> tuple[int, str]:
        prefixes = [problem.key[:length] for length in range(len(problem.key), 0, -1)]
        line = problem.line or next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), 0)
        was_set = any(prefix in self.overridden for prefix in prefixes) or (
            problem.key not in self.lines and any(key[: len(problem.key)] == problem.key for key in self.overridden)
        )
        if was_set and problem.key and not problem.line:
            line, place = 0, "--set "
        else:
            place = f"{self.file}:{line or 1}: " if line or self.lines else f"{self.file}: "
        key = f"{shorten(format_key(problem.key), 120)}: " if problem.key else ""
        return line, plain_text(place + key + shorten(problem.message, 600))


def format_key(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is probably a misspelling of, or None."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None
