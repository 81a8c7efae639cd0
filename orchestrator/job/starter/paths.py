"""Works out where a path in a script comes from: an option, a variable or plain text, and what follows that."""

import ast
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice, product

from orchestrator.job.starter.options import Option, environment_variable
from orchestrator.job.starter.program import Function, Program, argument, dotted_name, last_name

HYDRA_OUTPUT = Option("hydra.run.dir", "hydra.run.dir=")

# While a path is worked out, it is a glob in which \0name\0 stands for an option, and \0$NAME\0 for a variable.
_ROOT = re.compile(r"\0([^\0]*)\0")
_JOINS = ("join", "joinpath", "Path", "PurePath")
_KEEPS_ITS_ARGUMENT = {"str", "abspath", "expanduser", "realpath", "fspath", "sorted", "max", "list", "glob", "open"}
_KEEPS_ITS_ARGUMENT |= {"FileSystemWriter", "FileSystemReader", "to_absolute_path"}
_MOST_VALUES, _MOST_STEPS, _DEEPEST = 8, 2000, 16


@dataclass(frozen=True)
class ScriptPath:
    """A path as a script builds it. With neither an option nor a variable, `rest` is all of it."""

    option: Option | None
    variable: str | None
    rest: str  # a glob

    @property
    def root(self) -> object:
        """What two paths have in common if they are in the same folder."""
        return self.option or self.variable or self.rest.partition("/")[0] or self.rest


class PathFinder:
    """Follows an expression through assignments, arguments and return values, as far as that needs no running."""

    def __init__(self, program: Program, options: dict[str, Option]) -> None:
        self._program = program
        self._options = {**options, HYDRA_OUTPUT.key: HYDRA_OUTPUT}
        self._steps = 0
        self._assigned: dict[tuple[Function | None, str], list[ast.expr]] = defaultdict(list)
        assignments: list[ast.Assign | ast.AnnAssign] = [*program.all(ast.Assign), *program.all(ast.AnnAssign)]
        for node in assignments:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                scope = program.function_of(node) if isinstance(target, ast.Name) else None
                self._assigned[scope, dotted_name(target)] += filter(None, [node.value])
        for loop in program.all(ast.For):
            if isinstance(loop.target, ast.Name):
                self._assigned[program.function_of(loop), loop.target.id].append(loop.iter)
        self._functions = {function.name: function for function in program.all(ast.FunctionDef)}

    def paths(self, node: ast.expr | None) -> list[ScriptPath]:
        """Return what the expression may be, without the values that start with something unknown."""
        self._steps, found = 0, []
        for value in self._values(node, 0) if node else ():
            root = _ROOT.match(value)
            rest = re.sub(r"\*+", "*", _ROOT.sub("*", value[root.end() :] if root else value))
            rest = posixpath.normpath(rest.lstrip("/") if root else rest).removesuffix(".")
            if root and root[1].startswith("$"):
                found.append(ScriptPath(None, root[1][1:], rest))
            elif root or (value and not rest.startswith("*")):
                found.append(ScriptPath(self._options[root[1]] if root else None, None, rest))
        return list(dict.fromkeys(found))

    def option_in(self, node: ast.expr | None) -> Option | None:
        """Return the option whose value the expression is."""
        return next((path.option for path in self.paths(node) if path.option and not path.rest), None)

    def _values(self, node: ast.expr, depth: int) -> list[str]:
        self._steps += 1
        if depth > _DEEPEST or self._steps > _MOST_STEPS:
            return ["*"]
        if variable := environment_variable(self._program, node):
            return [f"\0${variable}\0"]
        match node:
            case ast.Constant(value):
                return [value.replace("\0", "")] if isinstance(value, str) else ["*"]
            case ast.JoinedStr(parts):
                return self._joined("", parts, depth)
            case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
                return self._joined("/" * isinstance(operator, ast.Div), [left, right], depth)
            case ast.BinOp(ast.Constant(str(text)), ast.Mod(), given):
                return self._formatted(text, given.elts if isinstance(given, ast.Tuple) else [given], depth)
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "format"), arguments):
                return self._formatted(text, arguments, depth)
            case ast.BoolOp(_, choices) | ast.List(choices) | ast.Tuple(choices):
                return self._any_of(choices, depth)
            case ast.IfExp(_, one, other):
                return self._any_of([one, other], depth)
            case ast.Call():
                return self._of_call(node, depth)
            case ast.FormattedValue(inner) | ast.Subscript(inner, ast.UnaryOp() | ast.Constant(int())):
                return self._values(inner, depth + 1)
        return self._of_name(node, depth)

    def _formatted(self, text: str, values: list[ast.expr], depth: int) -> list[str]:
        """Fill in the fields of `%` or `format`, in their order."""
        first, *others = re.split(r"%[-\d.]*\w|\{[^}]*\}", text)
        filled = zip([*values, *[ast.Constant(None)] * len(others)], map(ast.Constant, others), strict=False)
        return self._joined("", [ast.Constant(first), *(part for pair in filled for part in pair)], depth)

    def _of_call(self, call: ast.Call, depth: int) -> list[str]:
        name, owner = last_name(call.func), call.func.value if isinstance(call.func, ast.Attribute) else None
        is_method = owner and not self._program.full_name(owner).startswith(("os", "pathlib", "glob", "torch", "hydra"))
        if owner and is_method and name in ("joinpath", "glob", "resolve", "absolute", "expanduser", "as_posix"):
            return self._joined("/", [owner, *call.args], depth)
        if name == "get" and owner and isinstance(key := argument(call, 0), ast.Constant):
            return self._of_name(ast.Subscript(owner, key), depth)
        if name in _JOINS and not is_method:
            return self._joined("/", call.args, depth)
        if name in _KEEPS_ITS_ARGUMENT and call.args:
            return self._values(call.args[0], depth + 1)
        if function := self._functions.get(name):
            return self._any_of(
                [one.value for one in ast.walk(function) if isinstance(one, ast.Return) and one.value], depth
            )
        return ["*"]

    def _of_name(self, node: ast.expr, depth: int) -> list[str]:
        name = dotted_name(node)
        if name.endswith("runtime.output_dir"):
            return [f"\0{HYDRA_OUTPUT.key}\0"]
        if not isinstance(node, ast.Name):
            parts = name.split(".")
            keys = (".".join(parts[start:]) for start in range(1, len(parts)))
            if key := next((key for key in keys if key in self._options), None):
                return [f"\0{key}\0"]
            return self._any_of(self._assigned.get((None, name), []), depth)
        function = self._program.function_of(node)
        values = self._any_of(self._assigned.get((function, name), []), depth)
        parameters = [one.arg for one in (*function.args.args, *function.args.kwonlyargs)] if function else []
        if function and name in parameters:
            if function.decorator_list and name in self._options:  # as click passes it
                return [f"\0{name}\0"]
            values += self._any_of(self._passed(function, parameters, name), depth)
        elif function and values == ["*"]:
            values = self._any_of(self._assigned.get((None, name), []), depth)
        return [value for value in values if value != "*"] or ["*"]

    def _passed(self, function: Function, parameters: list[str], name: str) -> list[ast.expr]:
        """Return what the function's callers give for a parameter, or else its default."""
        position = parameters.index(name) - (parameters[0] in ("self", "cls"))
        defaults = dict(
            zip([one.arg for one in reversed(function.args.args)], reversed(function.args.defaults), strict=False)
        )
        given = (argument(call, position, name) or defaults.get(name) for call in self._program.callers(function))
        return list(filter(None, given))

    def _any_of(self, nodes: list[ast.expr], depth: int) -> list[str]:
        values = dict.fromkeys(value for node in nodes[:_MOST_VALUES] for value in self._values(node, depth + 1))
        return [value for value in values if value != "*"][:_MOST_VALUES] or ["*"]

    def _joined(self, separator: str, nodes: list[ast.expr], depth: int) -> list[str]:
        choices = product(*(self._values(node, depth + 1) for node in nodes))
        return [separator.join(parts) for parts in islice(choices, _MOST_VALUES)]
