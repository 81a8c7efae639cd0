"""Hyperparameters, from the strings in hyperparameters.json to arguments and a typed file."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.contract.plan import Plan

# No leading zeros, no yes and no, no 12:30: whatever YAML 1.1 would read differently from how it looks stays text.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,400})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}


@dataclass(frozen=True)
class Hyperparameter:
    """One hyperparameter, as text for the command line and as a value for files."""

    text: str  # as typed
    value: Any  # with its type


def read_hyperparameters(sent: Mapping[str, Any], plan: Plan | None = None) -> dict[str, Hyperparameter]:
    """Parse the strings that SageMaker `sent`. Those of the plan come first, in its order."""
    typed = plan.hyperparameters if plan else {}
    sent = {name: text for name, text in typed.items() if not text} | dict(sent)  # SageMaker may drop empty values
    found = {}
    for name in [*(name for name in typed if name in sent), *(name for name in sent if name not in typed)]:
        text = sent[name] if isinstance(sent[name], str) else json.dumps(sent[name])
        if plan and typed.get(name) == text:
            found[name] = Hyperparameter(text, text if name in plan.text_hyperparameters else _with_type(text))
        elif isinstance(unquoted := _from_json(text), str) and text.startswith('"'):
            # The SDK quotes strings, and its tuner quotes even numbers, which the plan can tell apart.
            tuned = plan is not None and name in typed and name not in plan.text_hyperparameters
            found[name] = Hyperparameter(unquoted, _with_type(unquoted) if tuned else unquoted)
        else:
            found[name] = Hyperparameter(text, None if text == "null" else _with_type(text))
    for name in plan.null_hyperparameters if plan else ():
        found.setdefault(name, Hyperparameter("", None))
    return found


def for_the_script(everything: Mapping[str, Hyperparameter], plan: Plan) -> dict[str, Hyperparameter]:
    """Leave out the hyperparameters that the SDK and tuning jobs add for themselves."""
    return {
        name: parameter
        for name, parameter in everything.items()
        if name in plan.hyperparameters or not (name.startswith("sagemaker_") or name == "_tuning_objective_metric")
    }


def placeholder_values(parameters: Mapping[str, Hyperparameter]) -> dict[str, str | list[str]]:
    """Return the values of `${hp.NAME}`, and of `${hyperparameters}` in each of its forms."""
    pairs: list[str] = []
    flags: list[str] = []
    assignments: list[str] = []
    for name, parameter in parameters.items():
        if parameter.value is None:
            continue
        pairs += [f"--{name}", parameter.text]
        assignments.append(f"{name}={parameter.text}")
        if parameter.value is not False:
            flags += [f"--{name}"] if parameter.value is True else [f"--{name}", parameter.text]
    return {
        **{f"hp.{name}": parameter.text for name, parameter in parameters.items()},
        "hyperparameters": pairs,
        "hyperparameters:flags": flags,
        "hyperparameters:assign": assignments,
    }


def as_yaml(parameters: Mapping[str, Hyperparameter]) -> str:
    lines = [f"{_yaml(name)}: {_yaml(parameter.value)}\n" for name, parameter in parameters.items()]
    return "".join(lines) or "{}\n"


def _with_type(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-+").isdigit() else float(text)
    if text.startswith(("[", "{")):
        return _from_json(text)
    return _BOOLEANS.get(text, text)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _yaml(value: Any) -> str:
    """Format a value as YAML. JSON will not do: PyYAML takes 1e-05 for text, and surrogate pairs for two characters."""
    if isinstance(value, float):
        mantissa, mark, exponent = repr(value).partition("e")
        special = {"inf": ".inf", "-inf": "-.inf", "nan": ".nan"}.get(mantissa)
        return special or f"{mantissa}{'' if '.' in mantissa else '.0'}{mark}{exponent}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        escaped = (
            char if " " <= char <= "~" else f"\\U{ord(char):08x}" for char in re.sub(r'["\\]', r"\\\g<0>", value)
        )
        return f'"{"".join(escaped)}"'
    return json.dumps(value)
