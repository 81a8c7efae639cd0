"""The options that a script takes: those of argparse, click and HfArgumentParser, or the keys of its Hydra config."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.job.spec.document import UnreadableError, read_document
from orchestrator.job.starter.program import Program, argument, constant

_MOST_KEYS = 1000


@dataclass(frozen=True)
class Option:
    """One thing that the script's command line can set."""

    key: str  # as the code reads it: `output_dir`, or `optim.lr`
    flag: str  # as it is typed: `--output-dir`, or `optim.lr=`; empty for a positional argument
    default: object = field(default=None, compare=False)
    variable: str | None = None  # of the environment, which gives its default
    is_switch: bool = False  # it takes no value
    is_required: bool = False

    @property
    def name(self) -> str:
        """Its name under `hyperparameters`."""
        return self.flag.removeprefix("--").removesuffix("=")

    def words(self, value: str) -> list[str]:
        if self.is_switch:
            return [self.flag]
        return [self.flag + value] if self.flag.endswith("=") or not self.flag else [self.flag, value]


def command_line_options(program: Program) -> dict[str, Option]:
    options: dict[str, Option] = {}
    for call in [*program.calls("add_argument"), *program.calls("option", of=["click"])]:
        if not (names := [name for name in map(constant, call.args) if isinstance(name, str)]):
            continue
        flags = sorted((name for name in names if name.startswith("-")), key=lambda name: not name.startswith("--"))
        named = constant(argument(call, None, "dest")) or next((name for name in names if name not in flags), None)
        key, default = str(named or flags[0].lstrip("-")).replace("-", "_"), argument(call, None, "default")
        action, counts = constant(argument(call, None, "action")), constant(argument(call, None, "nargs"))
        is_switch = action in ("store_true", "store_false") or bool(constant(argument(call, None, "is_flag")))
        is_required = bool(constant(argument(call, None, "required"))) or not (flags or counts in ("?", "*"))
        variable = default and environment_variable(program, default)
        option = Option(key, flags[0] if flags else "", constant(default), variable or None, is_switch, is_required)
        options.setdefault(key, option)
    return {option.key: option for option in _dataclass_options(program)} | options


def _dataclass_options(program: Program) -> Iterator[Option]:
    """Yield the fields of the script's own dataclasses that Transformers makes options of."""
    parsed = {
        node.id
        for call in program.calls("HfArgumentParser", "TrlParser")
        for node in ast.walk(call)
        if isinstance(node, ast.Name)
    }
    for statement in (one for kind in program.all(ast.ClassDef) if kind.name in parsed for one in kind.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            key, value = statement.target.id, statement.value
            default = argument(value, None, "default", "default_factory") if isinstance(value, ast.Call) else value
            variable = environment_variable(program, default) if default else None
            yield Option(key, f"--{key}", constant(default), variable, is_required=not default)


def environment_variable(program: Program, node: ast.expr) -> str | None:
    """Return the variable that `os.environ["NAME"]`, `os.environ.get("NAME")` or `os.getenv("NAME")` reads."""
    match node:
        case ast.Subscript(mapping, ast.Constant(str(name))) if program.full_name(mapping) == "os.environ":
            return name
        case ast.Call(function, [ast.Constant(str(name)), *_]) if program.full_name(function) in (
            "os.environ.get",
            "os.getenv",
        ):
            return name
    return None


def hydra_options(main: ast.Call, script: Path) -> dict[str, Option]:
    """Return the keys of the config that `@hydra.main` names, with those of the groups in its defaults list."""
    folder = script.parent / str(constant(argument(main, 0, "config_path")) or ".")
    tree = _read_config(folder, constant(argument(main, 1, "config_name")))
    defaults = tree.pop("defaults", None)
    for entry in defaults if isinstance(defaults, list) else ():
        for group, choice in entry.items() if isinstance(entry, dict) else ():
            if keys := _read_group(folder / group, choice):
                own = tree.get(group)
                tree[group] = keys | (own if isinstance(own, dict) else {})
    tree.pop("hydra", None)
    leaves = islice(_leaves(tree), _MOST_KEYS)
    return {key: Option(key, f"{key}=", value, is_required=value == "???") for key, value in leaves}


def _read_group(folder: Path, name: object) -> dict[str, Any]:
    """Return a group's keys, with those of the files beside it that its own defaults list names."""
    tree = _read_config(folder, name)
    defaults = tree.pop("defaults", None)
    for entry in defaults if isinstance(defaults, list) else ():
        for key, value in _read_config(folder, entry).items() if isinstance(entry, str) else ():
            own = tree.get(key, value)
            tree[key] = value | own if isinstance(value, dict) and isinstance(own, dict) else own
    tree.pop("defaults", None)
    return tree


def _read_config(folder: Path, name: object) -> dict[str, Any]:
    with suppress(UnreadableError):
        tree = read_document(folder / f"{str(name).removesuffix('.yaml')}.yaml").tree
        return dict(tree) if isinstance(tree, dict) else {}
    return {}


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
