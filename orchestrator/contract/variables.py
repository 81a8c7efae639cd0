"""The `${env.NAME}` references in the values of `env`, which only the node can fill."""

import re
from collections.abc import Mapping

# `$$` is matched so that it is passed over: `$${env.A}` holds no placeholder, and stays as typed.
_REFERENCE = re.compile(r"\$\$|\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")


def variables_in(value: str) -> list[str]:
    """Return the names of the variables that a value refers to."""
    return [name for name in _REFERENCE.findall(value) if name]


def with_filled(variables: Mapping[str, str], unfilled: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` plus `unfilled`, expanded in order as a shell would: an unset variable is empty."""
    filled = dict(variables)
    for name, value in unfilled.items():
        filled[name] = _REFERENCE.sub(lambda match: filled.get(match[1], "") if match[1] else match[0], value)
    return filled
