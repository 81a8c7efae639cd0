"""A training script and the project's modules that it imports, as syntax trees. Nothing of them is run."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from orchestrator.job.checks.script_reader import MAX_BYTES, parse_python

Function = ast.FunctionDef | ast.AsyncFunctionDef

_MAX_MODULES = 50  # direct imports first
_MAX_CALL_DEPTH = 4
_Node = TypeVar("_Node", bound=ast.AST)


class Program:
    """Answers questions about the code: what it imports, where it calls what, and what encloses a node."""

    def __init__(self, script: Path | None, source: Path) -> None:
        self.imports: set[str] = set()  # dotted names, without the project's own modules
        self._source = source
        self._nodes: dict[type, list[ast.AST]] = defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._files: dict[ast.AST, Path] = {}  # by module
        self._aliases: dict[str, str] = {}
        self._imported: set[str] = set()  # the names that imports of the project's own modules bind
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)  # by the last part of the name
        self._roots = [script.parent, source, source / "src"] if script else []
        files = [script] if script else []
        for file in files:
            with suppress(OSError, SyntaxError), file.open("rb") as opened:
                imported = self._add(parse_python(opened.read(MAX_BYTES)), file)
                files += [one for one in imported if one not in files][: _MAX_MODULES - len(files)]
        for call in self.all(ast.Call):
            self._calls[last_name(call.func)].append(call)

    def uses(self, *packages: str) -> bool:
        return any(name.partition(".")[0] in packages for name in self.imports)

    def all(self, kind: type[_Node]) -> list[_Node]:
        """Return the nodes of one kind, the script's first, in the order of their lines."""
        return [node for node in self._nodes[kind] if isinstance(node, kind)]

    def calls(self, *names: str, of: Sequence[str] = ()) -> list[ast.Call]:
        """Return the calls of functions or methods with these names, or only of those that come from these packages."""
        found = [call for name in names for call in self._calls.get(name, ())]
        return [call for call in found if not of or self.full_name(call.func).partition(".")[0] in of]

    def texts(self) -> Iterator[str]:
        return (node.value for node in self.all(ast.Constant) if isinstance(node.value, str))

    def mentions(self, name: str) -> bool:
        names = [*map(last_name, self.all(ast.Attribute)), *map(last_name, self.all(ast.Name))]
        return name in names or any(keyword.arg == name for keyword in self.all(ast.keyword))

    def full_name(self, node: ast.expr) -> str:
        """Return `torch.distributed.checkpoint.save` for `dcp.save`, by the imports."""
        first, dot, rest = dotted_name(node).partition(".")
        return self._aliases.get(first, first) + dot + rest

    def place(self, node: ast.AST) -> str:
        """Return `train.py:12`."""
        file = self._files[[node, *self.enclosing(node)][-1]]
        name = file.relative_to(self._source).as_posix() if file.is_relative_to(self._source) else file.name
        return f"{name}:{getattr(node, 'lineno', 1)}"

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.enclosing(node) if isinstance(outer, Function)), None)

    def callers(self, function: Function) -> list[ast.Call]:
        owner = self._parents[function]
        if isinstance(owner, ast.ClassDef):
            return self.calls(owner.name if function.name == "__init__" else function.name)
        # `model.train()` is no call of a function named `train`.
        calls = self.calls(function.name)
        return [one for one in calls if dotted_name(one.func).partition(".")[0] in (function.name, *self._imported)]

    def is_after(self, node: ast.AST, other: ast.AST) -> bool:
        """Return whether the node comes later in the nearest function, or module, from which both are reached."""
        lines = dict(reversed(list(self._call_stack(other))))
        return next((line > lines[scope] for scope, line in self._call_stack(node) if scope in lines), False)

    def conditions(self, node: ast.AST) -> Iterator[ast.If]:
        return (
            outer for outer in self.enclosing(node) if isinstance(outer, ast.If) and node not in ast.walk(outer.test)
        )

    def guards(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yield the conditions that must hold for the node to run, without those in whose `else` it is."""
        return (one.test for one in self.conditions(node) if any(node in ast.walk(line) for line in one.body))

    def loop_around(self, node: ast.AST, depth: int = 0) -> ast.For | ast.While | None:
        """Return the outermost loop within which the node runs, be it in a function that calls its own."""
        function = self.function_of(node)
        for call in self.callers(function)[:8] if function and depth < _MAX_CALL_DEPTH else ():
            if loop := self.loop_around(call, depth + 1):
                return loop
        loops = [outer for outer in self.enclosing(node) if isinstance(outer, ast.For | ast.While)]
        return loops[-1] if loops else None

    def _call_stack(self, node: ast.AST) -> Iterator[tuple[ast.AST, int]]:
        for _ in range(_MAX_CALL_DEPTH):
            function = self.function_of(node)
            yield function or list(self.enclosing(node))[-1], getattr(node, "lineno", 0)
            if not (function and (callers := self.callers(function))):
                return
            node = callers[0]

    def _add(self, module: ast.Module, file: Path) -> list[Path]:
        """Index a module, and return the project's files that it imports."""
        self._files[module] = file
        imported: list[Path] = []
        for node in sorted(ast.walk(module), key=lambda node: getattr(node, "lineno", 0)):
            self._nodes[type(node)].append(node)
            self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported += self._import(node, file)
        return list(dict.fromkeys(imported))

    def _import(self, node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
        package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
        for alias in node.names:
            parts = [*filter(None, package.split(".")), *alias.name.split(".")]
            if alias.asname or isinstance(node, ast.ImportFrom):
                self._aliases[alias.asname or alias.name] = ".".join(parts)
            roots = list(file.parents)[level - 1 : level] if level else self._roots
            stems = [root.joinpath(*parts[:length]) for root in roots for length in range(len(parts), 0, -1)]
            own = [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file()]
            yield from own
            self._imported |= {alias.asname or alias.name.partition(".")[0]} if own else set()
            if not (own or level or any(stem.is_dir() and any(stem.glob("*.py")) for stem in stems)):
                self.imports.add(".".join(parts))


def dotted_name(node: ast.expr) -> str:
    """Return `cfg.optim.lr` for that expression, or for `cfg["optim"].lr`. A call within it is passed over."""
    parts = []
    while True:
        match node:
            case ast.Attribute(value, str(name)) | ast.Subscript(value, ast.Constant(str(name))):
                parts.append(name)
                node = value
            case ast.Call(function):
                node = function
            case _:
                return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(parts)])


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def argument(call: ast.Call, position: int | None, *names: str) -> ast.expr | None:
    """Return the argument that is given at this position, or by one of these names."""
    if position is not None and 0 <= position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)


def constant(node: ast.expr | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None
