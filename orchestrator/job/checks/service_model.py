"""Checks of a request against botocore's SageMaker model, with the maximums, patterns and enums that botocore skips."""

import functools
import gzip
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from orchestrator.job.spec.problems import MAX_SHOWN, Key, Problem, nearest

# The model's patterns are Java's. These classes only ever stand within [ ].
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " \u00a0\u2000-\u200a\u3000", r"\p{Alnum}": "A-Za-z0-9"}
_UNITS = {"string": " characters", "list": " entries", "map": " entries"}


def conform(request: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Return the request with its text converted to the numbers and booleans that the model wants, and its problems."""
    problems: list[Problem] = []
    return _conform(request, "CreateTrainingJobRequest", (), problems), problems


def instance_types() -> list[str]:
    return list(_shapes()["TrainingInstanceType"]["enum"])


@functools.cache
def _shapes() -> dict[str, Any]:
    """Read the model as plain JSON, since importing botocore would take longer than all the rest of a dry run."""
    spec = importlib.util.find_spec("botocore")
    assert spec and spec.origin
    path = max(Path(spec.origin).parent.glob("data/sagemaker/*/service-2.json*"))
    data = path.read_bytes()
    return dict(json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["shapes"])


def _conform(value: Any, shape_name: str, key: Key, problems: list[Problem]) -> Any:
    shape = _shapes()[shape_name]
    try:
        value = _converted(value, shape["type"])
        _check_bounds(value, shape)
        # AWS adds instance types faster than users upgrade botocore, so an unknown one only warns.
        if isinstance(value, str) and shape_name != "TrainingInstanceType":
            _check_text(value, shape)
    except ValueError as error:
        problems.append(Problem(key, str(error)))
        return value
    if shape["type"] == "list":
        return [_conform(item, shape["member"]["shape"], (*key, index), problems) for index, item in enumerate(value)]
    if shape["type"] == "map":
        return {
            _conform(name, shape["key"]["shape"], (*key, name), problems): _conform(
                item, shape["value"]["shape"], (*key, name), problems
            )
            for name, item in value.items()
            if item is not None
        }
    return _conform_structure(value, shape, key, problems) if shape["type"] == "structure" else value


def _conform_structure(value: dict[str, Any], shape: Any, key: Key, problems: list[Problem]) -> dict[str, Any]:
    members = shape["members"]
    problems += [Problem((*key, name), "is required") for name in shape.get("required", ()) if value.get(name) is None]
    conformed = {}
    for name, item in value.items():
        if name not in members and name == "InstancePreferences" and key == ("ResourceConfig",):
            message = "a list of types needs a newer boto3; run pip install --upgrade boto3, or name one type"
            problems.append(Problem((*key, name), message))
        elif name not in members:
            meant = len(problems) < MAX_SHOWN and nearest(name, members)
            advice = f"did you mean {meant}?" if meant else "if it is new, upgrade boto3"
            problems.append(Problem((*key, name), f"unknown CreateTrainingJob field; {advice}"))
        elif item is not None:
            conformed[name] = _conform(item, members[name]["shape"], (*key, name), problems)
    return conformed


def _converted(value: Any, kind: str) -> Any:
    if kind in ("structure", "map", "list"):
        if not isinstance(value, list if kind == "list" else dict):
            raise ValueError("must be a list" if kind == "list" else "must be a map of key: value")
        return value
    if isinstance(value, dict | list | None):
        raise ValueError("must be one value")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if kind == "boolean":
        if text.lower() not in ("true", "false"):
            raise ValueError("must be true or false")
        return text.lower() == "true"
    try:
        return int(text) if kind in ("integer", "long") else float(text) if kind in ("float", "double") else text
    except ValueError:
        raise ValueError("must be a whole number" if kind in ("integer", "long") else "must be a number") from None


def _check_bounds(value: Any, shape: Any) -> None:
    unit = _UNITS.get(shape["type"], "")
    size = len(value) if unit else value
    found = f"has {size}{unit}" if unit else f"is {size}"
    if "max" in shape and size > shape["max"]:
        raise ValueError(f"{found}, and SageMaker allows at most {shape['max']}")
    if "min" in shape and size < shape["min"]:
        raise ValueError(f"{found}, and SageMaker needs at least {shape['min']}")


def _check_text(text: str, shape: Any) -> None:
    if text not in shape.get("enum", [text]):
        raise ValueError(f"must be one of {', '.join(shape['enum'][:12])}")
    pattern = shape.get("pattern", "(?s).*")
    if pattern in (".*", ".+") and re.search("[\n\r\x85\u2028\u2029]", text):
        raise ValueError("holds a line break, which SageMaker refuses; keep it on one line, with >- in place of | or >")
    for java, python in _JAVA_CLASSES.items():
        pattern = pattern.replace(java, python)
    if "\\p{" not in pattern and not re.fullmatch(pattern, text):
        raise ValueError(f"does not match SageMaker's pattern {shape['pattern']}")
