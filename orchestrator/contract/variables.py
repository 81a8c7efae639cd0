"""The placeholders in the values of `env`, which only the node can fill."""

import re
from collections.abc import Container, Mapping

# `$$` is matched so that it is passed over: `$${env.A}` holds no placeholder, and stays as typed.
_PLACEHOLDER = re.compile(r"\$\$|\$\{(?:env\.(?P<variable>[A-Za-z_][A-Za-z0-9_]*)|(?P<name>[^${}]+))\}")


def variables_in(value: str) -> list[str]:
    """Return the names of the variables that a value refers to."""
    return [match["variable"] for match in _PLACEHOLDER.finditer(value) if match["variable"]]


def needs_filling(value: str, placeholders: Container[str]) -> bool:
    """Return whether a value refers to a variable, or to one of these placeholders."""
    return any(match["variable"] or match["name"] in placeholders for match in _PLACEHOLDER.finditer(value))


def with_filled(
    variables: Mapping[str, str], unfilled: Mapping[str, str], placeholders: Mapping[str, str | list[str]]
) -> dict[str, str]:
    """Return `variables` plus `unfilled`, expanded in order. An unset variable is empty, and unknown text stays."""
    filled = dict(variables)

    def replace(match: re.Match[str]) -> str:
        value = filled.get(match["variable"], "") if match["variable"] else placeholders.get(match["name"])
        return value if isinstance(value, str) else match[0]

    for name, value in unfilled.items():
        filled[name] = _PLACEHOLDER.sub(replace, value)
    return filled
