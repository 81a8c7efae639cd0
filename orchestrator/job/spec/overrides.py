"""Changes to a job's tree before it is validated: `--set`, `local:`, and making paths absolute."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.job.spec.document import DEPTH_LIMIT, Quoted, UnreadableError, parse_document
from orchestrator.job.spec.model import as_tree
from orchestrator.job.spec.problems import Key, Origins, Problem

Overrides = Iterable[str | tuple[str, Any]] | Mapping[str, Any]  # `a.b=c`, or keys with their values
Tree = dict[str, Any]  # a job as plain dicts, lists and scalars, before it is validated

_TEXT_MAPS = ("env", "secrets", "tags", "metrics")
_NAMED_MAPS = (*_TEXT_MAPS, "hyperparameters")  # their keys are the user's own, and may hold dots


def apply_overrides(tree: Tree, overrides: Overrides, origins: Origins) -> list[Problem]:
    """Apply `--set` overrides to the tree in place, and return their mistakes. They also win over `local:`."""
    problems = []
    listed = overrides.items() if isinstance(overrides, Mapping) else overrides
    for override in [overrides] if isinstance(overrides, str) else listed:
        dotted, equals, text = override.partition("=") if isinstance(override, str) else (override[0], "=", "")
        key = _split_key(tree, dotted.strip())
        origins.overridden.add(key)
        if not all(key) or len(key) > DEPTH_LIMIT or not equals:
            problems.append(Problem(key, "must be KEY=VALUE, as in --set hyperparameters.epochs=3"))
            continue
        value = _read_value(key, text) if isinstance(override, str) else as_tree(override[1])
        if not _put(tree, key, value):
            problems.append(Problem(key, "is inside something that is not a map; set the whole value"))
        elif _is_inside_local_replacement(tree, key):
            origins.overridden.add(("local", *key))
            _put(tree, ("local", *key), value)
        elif key[0] != "local":
            remove(tree, ("local", *key))
    return problems


def read_override(dotted: str, text: str) -> Any:
    """Parse a value as `--set` does for this key."""
    return _read_value(_split_key({}, dotted), text)


def with_local(tree: Tree) -> Tree:
    """Return the tree with its `local:` section applied."""
    return {**with_keys(tree, tree["local"]), "local": {}}


def with_keys(tree: Tree, keys: Tree) -> Tree:
    """Return the tree with these keys applied, as those of `local:` or of a fallback are.

    Maps merge by key. An input, an image or a hyperparameter is replaced entirely, and null removes an entry.
    """
    merged = dict(tree)
    for name, value in keys.items():
        if name == "sagemaker":
            merged[name] = deep_merge(tree.get(name), value)
        elif isinstance(value, dict) and isinstance(tree.get(name), dict) and name != "image":
            entries = {**tree[name], **value}
            merged[name] = {key: item for key, item in entries.items() if item is not None or key not in value}
        else:
            merged[name] = value
    return merged


def deep_merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return {**base, **{key: deep_merge(base.get(key), value) for key, value in over.items()}}


def remove(tree: Any, key: Key) -> None:
    for part in key[:-1]:
        tree = tree.get(part) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree.pop(key[-1], None)


def resolve_paths(tree: Tree, folder: Path, overridden: set[Key]) -> None:
    """Make the tree's paths absolute, in place.

    They are relative to `folder`. One from the command line may also be relative to the current folder.
    """
    for key, parent in _paths_in(tree):
        typed = parent.get(str(key[-1]))
        if not isinstance(typed, str) or not typed or "://" in typed or "\0" in typed:
            continue
        spellings = [os.path.expanduser(text) for text in (typed, typed.replace("\\", "/"))]
        was_set = any(key[:length] in overridden for length in range(len(key) + 1))
        candidates = [base / text for base in ([folder, Path.cwd()] if was_set else [folder]) for text in spellings]
        parent[str(key[-1])] = os.path.realpath(next(filter(os.path.exists, candidates), candidates[0]))


def _paths_in(tree: Tree, prefix: Key = ()) -> Iterator[tuple[Key, Tree]]:
    """Yield the key of each value that may be a path, with the map that holds it."""
    yield (*prefix, "source"), tree
    if isinstance(image := tree.get("image"), dict):
        yield (*prefix, "image", "dockerfile"), image
        yield (*prefix, "image", "context"), image
    if isinstance(inputs := tree.get("inputs"), dict):
        for name, value in inputs.items():
            key = (*prefix, "inputs", name)
            yield ((*key, "from"), value) if isinstance(value, dict) else (key, inputs)
    if not prefix and isinstance(tree.get("local"), dict):
        yield from _paths_in(tree["local"], ("local",))


def _is_inside_local_replacement(tree: Tree, key: tuple[str, ...]) -> bool:
    """Return whether the key is part of a value that `local:` replaces entirely, so that it must be set there too."""
    depth = {"image": 1, "inputs": 2, "hyperparameters": 2}.get(key[0], len(key))
    value = tree.get("local")
    for part in key[:depth]:
        value = value.get(part) if isinstance(value, dict) else None
    return len(key) > depth and value is not None


def _split_key(tree: Tree, dotted: str) -> tuple[str, ...]:
    """Split a dotted key. `hyperparameters.model.depth` ends in the key `model.depth`, unless `model` is a map."""
    section, _, rest = dotted.partition(".")
    inner = tree.get(section)
    inner = inner if isinstance(inner, dict) else {}
    if section == "local" and rest and not rest.startswith("local."):
        return (section, *_split_key(inner, rest))
    if section in _NAMED_MAPS and rest and not isinstance(_as_map(inner.get(rest.partition(".")[0])), dict):
        return section, rest
    return (section, rest) if rest in inner else tuple(dotted.split("."))


def _read_value(key: tuple[str, ...], text: str) -> Any:
    """Parse the value of a `--set`. It stays as typed, unless it is null, quoted, or a list or map in brackets."""
    brackets = ("''", '""') if len(key) > 1 and key[-2] in _TEXT_MAPS else ("''", '""', "[]", "{}")
    if text == "null" or (len(text) > 1 and text[0] + text[-1] in brackets):
        with contextlib.suppress(UnreadableError):
            document = parse_document(text)
            if not document.problems:
                return document.tree
    return text


def _as_map(value: Any) -> Any:
    """Parse a hyperparameter's map, which a loaded job holds as JSON. Return any other value unchanged."""
    is_json = isinstance(value, str) and not isinstance(value, Quoted) and value.startswith("{")
    return _read_value((), value) if is_json else value


def _put(tree: Tree, key: tuple[str, ...], value: Any) -> bool:
    """Set a key, creating the maps above it. Return False if something that is not a map is in the way."""
    for depth, part in enumerate(key[:-1]):
        inner = _as_map(tree.get(part))
        if isinstance(inner, str) and key[depth - 1 : depth] == ("inputs",):
            inner = {"from": inner}
        elif isinstance(inner, str | int) and key[: depth + 1] in (("relaunch",), ("local", "relaunch")):
            inner = {"times": inner}
        elif inner is None or (part in ("image", "vpc") and not isinstance(inner, dict)):
            inner = {}
        if not isinstance(inner, dict):
            return False
        tree[part] = inner
        tree = inner
    if value is None and key[-2:-1] and key[-2] in (*_TEXT_MAPS, "inputs") and key[0] != "local":
        tree.pop(key[-1], None)
    else:
        tree[key[-1]] = value
    return True
