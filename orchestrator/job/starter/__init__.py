"""What `orchestrator init` writes: a first job file, its schema, and a sample script if the user has none."""

import json
import os
import re
import shlex
from pathlib import Path
from string import Template

from orchestrator.contract.commands import escape, is_python
from orchestrator.contract.errors import UsageError
from orchestrator.job.checks.files import content_problems
from orchestrator.job.checks.launchers import launcher_in_file
from orchestrator.job.checks.script_reader import interpreter_of
from orchestrator.job.loading import load_job
from orchestrator.job.spec.schema import json_schema

SCHEMA_FILE = "orchestrator.schema.json"

_HERE = Path(__file__).parent


def write_starter(job_file: Path, script: Path | None) -> list[Path]:
    """Write the starter files and return their paths. Only the schema may replace an existing file."""
    if os.path.lexists(job_file):
        raise UsageError(f"{job_file} exists already; remove it, or choose another name with --output")
    if script and not script.is_file():
        raise UsageError(f"there is no file {script}; name your training script, or name none to get a sample")
    folder = job_file.parent
    folder.mkdir(parents=True, exist_ok=True)
    contents = {folder / SCHEMA_FILE: json.dumps(json_schema(), indent=2) + "\n"}
    script = script or folder / "train.py"
    if not os.path.lexists(script):
        contents[script] = (_HERE / "train.py.txt").read_text()
    contents[job_file] = _job_text(job_file, script.parent.resolve() / script.name)
    for path, text in contents.items():
        path.write_text(text, encoding="utf-8")
    return list(contents)


def starter_warnings(job_file: Path) -> list[str]:
    """Return the warnings or errors that `submit` would give for the user's script and requirements."""
    try:
        return [problem.as_warning() for problem in content_problems(load_job(job_file))]
    except UsageError as error:
        return str(error).splitlines()


def _job_text(job_file: Path, script: Path) -> str:
    folder = job_file.parent.resolve()
    source = folder if script.is_relative_to(folder) else script.parent
    within = script.relative_to(source).as_posix()
    program = within if within.endswith(".py") and not within.startswith("-") else f"./{within}"
    has_requirements = (source / "requirements.txt").is_file()
    return Template((_HERE / "job.yaml").read_text()).substitute(
        schema=f"./{SCHEMA_FILE}",
        job_file=shlex.quote(job_file.name),
        name=_as_yaml((source.name or "job") if script.stem in ("train", "main") else script.stem),
        source=_as_yaml(Path(os.path.relpath(source, folder)).as_posix()),
        requirements=("" if has_requirements else "# ") + "requirements: requirements.txt    # installed once per node",
        launcher=("" if launcher_in_file(script) else "# ")
        + "launcher: script    # train runs once per node, and calls torchrun, accelerate launch or deepspeed",
        train=_as_yaml(f"{_runner_of(script)}{shlex.quote(escape(program))} ${{hyperparameters}}"),
    )


def _runner_of(script: Path) -> str:
    """Return the interpreter to put before a script that cannot start by itself, or ""."""
    if script.suffix == ".py":
        return ""
    with script.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"#!") and os.access(script, os.X_OK):
        return ""
    program = os.path.basename(next(iter(interpreter_of(start)), "bash" if script.suffix == ".sh" else ""))
    return "python " if is_python(program) else f"{program} " if program in ("sh", "bash") else ""


def _as_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z.][\w./ ${}-]*(?<! )", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)
