"""Finds the metrics that a script prints, from the text that comes just before a value."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

from orchestrator.job.starter.program import Program

NUMBER = "([0-9.e+-]+)"

_MOST_METRICS = 6
_LABEL = re.compile(
    r"\b((?:(?:train|training|val|valid|validation|eval|test) )?[\w/]*(?:loss|acc|accuracy|ppl|perplexity|f1|mAP\w*))"
    r"""(['"]?[ \t]*[:=]?[ \t]*)$""",
    re.IGNORECASE,
)
_FIELD = re.compile(r"%[-\d.]*[sfeg]|\{[^{}]*\}")


def printed_metrics(program: Program) -> dict[str, str]:
    """Return a pattern for each, by name."""
    metrics: dict[str, str] = {}
    for call in program.calls("print", "info", "write", "set_description"):
        for match in filter(None, map(_LABEL.search, _texts_before_values(call))):
            separator = re.sub(r"[ \t]+", " +", match[2])
            metrics.setdefault(re.sub(r"\W", "_", match[1]).lower(), rf"\b{match[1]}{separator}{NUMBER}")
    return dict(list(metrics.items())[:_MOST_METRICS])


def _texts_before_values(call: ast.Call) -> Iterator[str]:
    for one, following in pairwise(call.args):  # print("loss", value)
        if isinstance(one, ast.Constant) and isinstance(one.value, str) and not isinstance(following, ast.Constant):
            yield f"{one.value[-80:]} "
    for node in (node for given in call.args for node in ast.walk(given)):
        if isinstance(node, ast.JoinedStr):
            yield from (str(part.value)[-80:] for part in node.values[:-1] if isinstance(part, ast.Constant))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from (text[-80:] for text in _FIELD.split(node.value)[:-1])
