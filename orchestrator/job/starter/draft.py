"""The job file that `init` is putting together, and what it has to tell the user."""

import ast
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.contract.commands import escape
from orchestrator.job.request.bundle import is_excluded
from orchestrator.job.starter.options import Option
from orchestrator.job.starter.paths import PathFinder, ScriptPath
from orchestrator.job.starter.program import Program

CHECKPOINTS, MODEL = "${checkpoint_dir}", "${model_dir}"
CHECKPOINTS_IN_PYTHON = 'os.environ["ORCHESTRATOR_CHECKPOINT_DIR"]'
MODEL_IN_PYTHON = 'os.environ["SM_MODEL_DIR"]'

_BY_VARIABLE = {"ORCHESTRATOR_CHECKPOINT_DIR": CHECKPOINTS, "SM_MODEL_DIR": MODEL}
_BY_PATH = {"/opt/ml/checkpoints": CHECKPOINTS, "/opt/ml/model": MODEL}


@dataclass
class Draft:
    """What was read of a project, and the keys that follow from it. Each part of `init` adds to it."""

    source: Path
    program: Program
    options: dict[str, Option]
    finder: PathFinder
    command: list[str]  # `train`, up to its arguments
    found: list[str] = field(default_factory=list)  # the frameworks and the like
    arguments: dict[Option, str] = field(default_factory=dict)
    fixed: dict[Option, str] = field(default_factory=dict)  # what a shell script passes itself
    style: str = "hyperparameters"  # the placeholder that passes them
    hyperparameters: dict[str, str] = field(default_factory=dict)
    requirements: str | None = None
    nodes: int = 2
    procs_per_node: int | None = None
    has_launcher: bool = False
    prepare: list[str] = field(default_factory=list)
    inputs: dict[str, str | Path] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    resume: tuple[str, list[str]] | None = None  # the pattern, and the arguments
    resumes: bool = False  # with that key or by itself
    artifacts: list[str] = field(default_factory=list)
    is_sharded: bool = False
    metrics: dict[str, str] = field(default_factory=dict)
    tensorboard: bool = False
    local: dict[str, dict[str, str | Path]] = field(default_factory=dict)
    script_edits: list[str] = field(default_factory=list)
    job_edits: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def give(self, option: Option, value: str) -> None:
        if option not in self.fixed or not any(name in self.fixed[option] for name in _BY_VARIABLE):
            self.arguments.setdefault(option, value)

    def ask_for(self, node: ast.AST | None, what: str, *lines: str) -> None:
        """Record an edit that the script needs at this node, with the lines to write."""
        place = f"{self.program.place(node)}: " if node else ""
        self.script_edits.append("\n".join([place + what, *(f"    {line}" for line in lines)]))

    def folder_of(self, path: ScriptPath) -> tuple[str, str] | None:
        """Return which of the node's folders the path is in as things stand, and its name within that."""
        if path.option in self.arguments:
            folder, _, inner = self.arguments[path.option].partition("/")
            return folder, posixpath.join(inner, path.rest).rstrip("/")
        variable = path.variable or (path.option and path.option.variable)
        if path.option in self.fixed:
            variable = next((name for name in _BY_VARIABLE if name in self.fixed[path.option]), None)
        if variable or path.option:
            return (_BY_VARIABLE[variable], path.rest) if variable and variable in _BY_VARIABLE else None
        if self.prepare[2:] == [f"{CHECKPOINTS}/{path.rest}", path.rest]:
            return CHECKPOINTS, path.rest
        known = {**_BY_PATH, **dict.fromkeys(self.prepare[-1:], CHECKPOINTS)}
        root = next((root for root in known if f"{path.rest}/".startswith(f"{root}/")), None)
        return (known[root], path.rest.removeprefix(root).lstrip("/")) if root else None

    def aim(self, path: ScriptPath, folder: str, *, is_file: bool) -> tuple[str, str] | None:
        """Make the path lead into this folder, unless it leads into one already. Return where it then leads."""
        if self.folder_of(path):
            pass
        elif path.option and not path.option.is_switch:
            name = posixpath.basename(str(path.option.default or "")) or ("model.pt" if folder == MODEL else "last.pt")
            self.give(path.option, f"{folder}/{escape(name)}" if is_file and not path.rest else folder)
        elif path.variable:
            self.env[path.variable] = folder
            return folder, path.rest
        elif folder == CHECKPOINTS and not self.prepare and self._may_link(path, is_file):
            first, slash, _ = path.rest.partition("/")
            self.prepare = ["ln", "-s", CHECKPOINTS + f"/{first}" * (is_file and not slash), first]
        return self.folder_of(path)

    def _may_link(self, path: ScriptPath, is_file: bool) -> bool:
        """Return whether the path starts with a fixed name that the node will not have, so that a link can be it."""
        first, slash, _ = path.rest.partition("/")
        if not first or first.startswith(("~", "-", "..")) or {"*", "$"} & set(first):
            return False
        removals = self.program.calls("rename", "move", "unlink") + self.program.calls("replace", "remove", of=["os"])
        if is_file and not slash and (removals or any(len(call.args) == 1 for call in self.program.calls("replace"))):
            return False  # that would remove the link
        return not os.path.lexists(self.source / first) or is_excluded(self.source, first)
