"""What `orchestrator init` writes: a job file that fits the project, its schema, and a script if there is none.

Start at `draft_job` below. program.py, options.py and paths.py read the code, without running it. frameworks.py,
saving.py and surroundings.py add what follows from it to a `Draft`, which writing.py turns into YAML.
"""

import json
import os
from pathlib import Path

from orchestrator.contract.errors import UsageError
from orchestrator.job.checks.files import content_problems
from orchestrator.job.checks.launchers import launcher_in_file
from orchestrator.job.loading import load_job
from orchestrator.job.spec.schema import json_schema
from orchestrator.job.starter.draft import Draft
from orchestrator.job.starter.entry import Entry, find_requirements, find_script, read_entry
from orchestrator.job.starter.frameworks import fit_trainer
from orchestrator.job.starter.metrics import printed_metrics
from orchestrator.job.starter.options import command_line_options, hydra_options
from orchestrator.job.starter.paths import HYDRA_OUTPUT, PathFinder
from orchestrator.job.starter.program import Program
from orchestrator.job.starter.surroundings import (
    fit_options,
    fit_process_group,
    fit_toolkit,
    fit_trackers,
    remark_on_needs,
)
from orchestrator.job.starter.writing import SCHEMA_FILE, job_text

_SAMPLE = Path(__file__).with_name("train.py.txt")


def write_starter(job_file: Path, script: Path | None) -> tuple[list[Path], Draft]:
    """Write the starter files, and return their paths and the draft. Only the schema may replace an existing file."""
    if os.path.lexists(job_file):
        raise UsageError(f"{job_file} exists already; remove it, or choose another name with --output")
    if script and not script.is_file():
        raise UsageError(f"there is no file {script}; name your training script, or name none to get a sample")
    if script and script.suffix == ".ipynb":
        raise UsageError(
            f"{script} is a notebook; make a script of it with `jupyter nbconvert --to script`, and name that"
        )
    job_file.parent.mkdir(parents=True, exist_ok=True)
    written = [job_file.with_name(SCHEMA_FILE)]
    if not os.path.lexists(script := script or find_script(job_file.parent)):
        script.write_text(_SAMPLE.read_text(), encoding="utf-8")
        written.append(script)
    script = script.parent.resolve() / script.name
    source = _source_of(script, job_file.parent.resolve())
    draft = draft_job(script, source)
    name = (source.name or "job") if script.stem in ("train", "main") else script.stem
    written[0].write_text(json.dumps(json_schema(), indent=2) + "\n", encoding="utf-8")
    job_file.write_text(job_text(draft, name, job_file), encoding="utf-8")
    return [*written, job_file], draft


def draft_job(script: Path, source: Path) -> Draft:
    entry = read_entry(script, source)
    program = Program(entry.python, source)
    hydra_main = next(iter(program.calls("main", of=["hydra"])), None)
    options = hydra_options(hydra_main, entry.python) if hydra_main and entry.python else command_line_options(program)
    draft = Draft(
        source, program, options, PathFinder(program, options), entry.command, metrics=printed_metrics(program)
    )
    _fit_project(draft, script, entry)
    fit_toolkit(draft)
    if entry.python:
        fit_trainer(draft)
    else:
        draft.remarks.append(
            f"No Python script was found in {script.name}, so nothing is known of how it saves or resumes."
        )
    fit_process_group(draft)
    fit_trackers(draft)
    fit_options(draft)
    remark_on_needs(draft)
    if hydra_main:
        draft.found.append("Hydra")
        draft.style = "hyperparameters:assign"
        draft.give(HYDRA_OUTPUT, "${output_dir}")
    elif any(option.is_switch for option in options.values()):
        draft.style = "hyperparameters:flags"
    needs_arguments = draft.arguments or draft.resume or draft.hyperparameters
    if entry.shell_line and needs_arguments and not {"$@", "${@}", "$*"}.intersection(entry.shell_words):
        draft.script_edits.insert(
            0, f'{script.name}:{entry.shell_line}: end this command with "$@", so that it gets the job\'s arguments.'
        )
    return draft


def starter_warnings(job_file: Path) -> list[str]:
    """Return the warnings or errors that `submit` would give for the user's script and requirements."""
    try:
        return [problem.as_warning() for problem in content_problems(load_job(job_file))]
    except UsageError as error:
        return str(error).splitlines()


def _source_of(script: Path, folder: Path) -> Path:
    """Return the job file's folder if that holds the script, and else the nearest folder that is no package."""
    if script.is_relative_to(folder):
        return folder
    root = next(parent for parent in script.parents if not (parent / "__init__.py").exists())
    return root.parent if root.name == "src" and root != script.parent else root


def _fit_project(draft: Draft, script: Path, entry: Entry) -> None:
    draft.requirements, installs_itself = find_requirements(draft.source)
    if entry.is_in_src:
        draft.found.append("a src/ layout")
        draft.env |= {} if installs_itself else {"PYTHONPATH": "src:${env.PYTHONPATH}"}
    if launcher := launcher_in_file(script):
        draft.found.append(f"a script that calls {launcher}")
        draft.has_launcher = True
    words = [part for word in entry.shell_words for part in (word.split("=", 1) if "=" in word else [word])]
    for flag, value in zip(words, [*words[1:], ""], strict=False):
        draft.fixed |= {option: value for option in draft.options.values() if option.flag.removesuffix("=") == flag}
