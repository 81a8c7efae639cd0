"""Turns a sweep's `--over` and `--samples` into the overrides of each run. No I/O."""

import math
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from orchestrator.contract.errors import UsageError
from orchestrator.job.spec.overrides import read_override

MAX_RUNS = 1000

Over = Iterable[str] | Mapping[str, Any]

_THE_SAME_FOR_ALL = ("name", "region", "bucket", "local")
_RANGE = re.compile(r"\s*(uniform|loguniform|randint)\s*\((.*)\)\s*")
_LIKE_A_RANGE = re.compile(r"\s*([\w.-]+)\s*\([-+\d.eE ]+,[-+\d.eE, ]+\)\s*")
# A quote counts only at the start of a value, so that an apostrophe is plain text.
_TOKEN = re.compile(r"""(?<![^,\[{(:\s])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Range:
    """Numbers to draw from. Both ends are included."""

    kind: str
    low: float
    high: float

    def draw(self, dice: random.Random) -> str:
        if self.kind == "randint":
            return str(dice.randint(int(self.low), int(self.high)))
        if self.kind == "loguniform":
            value = math.exp(dice.uniform(math.log(self.low), math.log(self.high)))
        else:
            value = dice.uniform(self.low, self.high)
        # Rounded to be read, but only as far as the range allows.
        digits = 4 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return repr(min(self.high, max(self.low, float(f"{value:.{digits}g}"))))


def variations(over: Over, samples: int | None = None, seed: int | None = None) -> list[dict[str, Any]]:
    """Return each run's overrides: the whole grid, in which the last key varies fastest, or `samples` of it."""
    axes, dice = _axes(over), random.Random(seed)
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    size = math.prod(map(len, lists)) if len(lists) == len(axes) else math.inf
    if samples is None and size == math.inf:
        raise UsageError("a range has no grid; say how many runs to draw, as in --samples 20")
    if not 1 <= (count := min(size, size if samples is None else samples)) <= MAX_RUNS:
        raise UsageError(f"a sweep has 1 to {MAX_RUNS:,} runs, and this would have {count:,}; set --samples")
    if count == size:
        return [dict(zip(axes, values, strict=True)) for values in product(*lists)]
    drawn: dict[str, dict[str, Any]] = {}
    for _ in range(100 * int(count)):  # a narrow randint may have fewer values than were asked for
        one = {key: dice.choice(axis) if isinstance(axis, list) else axis.draw(dice) for key, axis in axes.items()}
        drawn[repr(one)] = one
        if len(drawn) == count:
            break
    return list(drawn.values())


def _axes(over: Over) -> dict[str, list[Any] | Range]:
    axes: dict[str, list[Any] | Range] = {}
    texts = [over] if isinstance(over, str) else over
    for key, values in over.items() if isinstance(over, Mapping) else (text.partition("=")[::2] for text in texts):
        if (key := key.strip()) in axes:
            raise UsageError(f"--over has {key} twice; give all its values once, with commas between them")
        if key.partition(".")[0] in _THE_SAME_FOR_ALL:
            raise UsageError(f"a sweep cannot vary {key}; make one sweep for each value, with --set")
        axes[key] = _axis(key, values)
    if not axes:
        raise UsageError("say what to vary, as in --over hyperparameters.lr=0.1,0.01")
    return axes


def _axis(key: str, values: Any) -> list[Any] | Range:
    if isinstance(values, str):
        if match := _RANGE.fullmatch(values):
            return _range(key, match[1], match[2])
        if match := _LIKE_A_RANGE.fullmatch(values):
            raise UsageError(
                f"--over {key}: {match[1]} is no range; write uniform, loguniform or randint, or put text in quotes"
            )
        if "" in (texts := _split(key, values)):
            raise UsageError(f"--over {key} lacks a value; write KEY=x,y,z with no spaces, and '' for empty text")
        if any(map(_RANGE.fullmatch, texts)):
            raise UsageError(f"--over {key} has a range within a list; give one or the other")
        values = [read_override(key, text) for text in texts]
    elif not isinstance(values, Iterable) or isinstance(values, Mapping):
        raise UsageError(f"the values of {key} must be a list, or a range such as 'uniform(0,1)'")
    return list({repr(value): value for value in values}.values())


def _split(key: str, text: str) -> list[str]:
    """Split at each comma outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise UsageError(f"--over {key} has a bracket without its partner; close it, or quote that value")
    return [value.strip() for value in values]


def _range(key: str, kind: str, ends: str) -> Range:
    try:
        low, high = map(int if kind == "randint" else float, ends.split(","))
    except ValueError:
        low = high = math.nan
    if not (-1e300 < low < high < 1e300 and (kind != "loguniform" or low > 0)):
        needs = {"randint": "whole numbers", "loguniform": "numbers above zero"}.get(kind, "numbers")
        raise UsageError(f"--over {key}: {kind} needs two {needs}, the lower one first")
    return Range(kind, low, high)
