"""Load a job file into a Job, and report all of its mistakes at once.

The steps are: parse the YAML into a tree (`spec/document.py`), apply `--set` and make paths absolute
(`spec/overrides.py`), validate each key (`spec/validation.py`), and check the job as a whole (`checks/`).
"""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from orchestrator.contract.errors import UsageError
from orchestrator.job.checks.fallbacks import fallback_problems
from orchestrator.job.checks.files import file_problems
from orchestrator.job.checks.keys import key_problems
from orchestrator.job.checks.request import request_problems
from orchestrator.job.spec.document import UnreadableError, read_document
from orchestrator.job.spec.model import Job, as_tree, for_rehearsal
from orchestrator.job.spec.overrides import Overrides, Tree, apply_overrides, resolve_paths, with_local
from orchestrator.job.spec.problems import MAX_SHOWN, Origins, Problem
from orchestrator.job.spec.validation import Validated, validate


def load_job(
    path: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = (), *, on: str | None = None
) -> Job:
    """Read a job file, or a map of its keys with paths relative to the current folder.

    Raises UsageError, with a line for each mistake.

    `overrides` are `a.b=c` as for `--set`, or a map such as `{"a.b": 3}`. With `on`, the result is the job for that
    backend. Without it, what is wrong on only some backends is left for `for_backend` to find.
    """
    if isinstance(path, Mapping):
        return _overridden_job(as_tree(path), Origins(), overrides, on)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"a job is a file's path or a map of its keys, not {type(path).__name__}")
    file = Path(path).expanduser()
    origins = Origins(str(path))
    try:
        document = read_document(file)
    except UnreadableError as error:
        raise origins.error(error.problems) from None
    if not isinstance(document.tree, dict):
        message = "is not a job file, which is a map with at least name and train; orchestrator init writes one"
        raise origins.error([Problem((), message, line=1)])
    origins.lines = document.lines
    tree = as_tree(document.tree)  # a copy, so that an override never reaches through an alias
    problems = document.problems + apply_overrides(tree, overrides, origins)
    resolve_paths(tree, file.absolute().parent, origins.overridden)
    return _checked_job(tree, origins, on, problems)


def for_backend(job: Job, on: str, overrides: Overrides = ()) -> Job:
    """Return the job as this backend runs it, with `local:` applied or dropped. Raises UsageError."""
    return _overridden_job(as_tree(job), deepcopy(job._origins), overrides, on)


def _overridden_job(tree: Tree, origins: Origins, overrides: Overrides, on: str | None) -> Job:
    problems = apply_overrides(tree, overrides, origins)
    resolve_paths(tree, Path.cwd(), set())
    return _checked_job(tree, origins, on, problems)


def _checked_job(tree: Tree, origins: Origins, on: str | None, problems: list[Problem]) -> Job:
    """Validate and check a tree, and return its Job. Raises UsageError for `problems` and for any found here."""
    written = validate(tree)
    local_keys = written.job.local
    local = validate(with_local(tree)) if local_keys else written
    problems += written.problems + _blame_local(local.problems, local_keys)

    if on == "sagemaker":
        problems += _backend_problems(written, on)
    elif on:
        problems += _blame_local(_backend_problems(local, on), local_keys)
    else:
        problems += _blame_local(_problems_on_every_backend(written, local), local_keys)
    # A rehearsal never falls back, but it is where a mistake in the list should show.
    if problems := problems or _new_fallback_problems(written.job, "sagemaker" if on == "sagemaker" else "compose"):
        raise origins.error(problems)

    chosen = written if on in (None, "sagemaker") else local
    job = chosen.job.model_copy(update={"local": {}} if on else None)
    if on not in (None, "sagemaker"):
        job = for_rehearsal(job)
    job._origins = origins
    return job


def _new_fallback_problems(job: Job, on: str) -> list[Problem]:
    """Return the mistakes of `relaunch.fallback`, unless the job that it changes is only valid under `local:`."""
    if not (job.relaunch and job.relaunch.fallback) or any(key_problems(job, on)) or request_problems(job):
        return []
    return list(fallback_problems(job, on))


def _problems_on_every_backend(written: Validated, local: Validated) -> list[Problem]:
    """Return the problems that the job has both with and without its `local:` section."""
    # Compose stands for any backend, as it needs the image's files but no instance type.
    problems = _backend_problems(local, "compose")
    if not problems or local is written:
        return problems
    wrong_as_written = {problem.key for problem in _backend_problems(written, "compose")}
    return [problem for problem in problems if problem.key in wrong_as_written]


def _backend_problems(validated: Validated, on: str) -> list[Problem]:
    """Run the checks for one backend, and drop the problems that may only follow from an invalid key."""
    job = validated.job
    # Each suggestion is a search, so a file with thousands of mistakes is not checked to its end.
    found = [*islice(chain(key_problems(job, on), file_problems(job, on)), 2 * MAX_SHOWN), *request_problems(job)]
    return [problem for problem in found if validated.invalid_keys.isdisjoint(problem.depends_on)]


def _blame_local(problems: list[Problem], local: Tree) -> list[Problem]:
    """Point each problem that comes from the `local:` section at its key in that section."""

    def is_overridden(problem: Problem) -> bool:
        if not problem.key or problem.key[0] not in local:
            return False
        value = local[str(problem.key[0])]
        return not isinstance(value, dict) or not problem.key[1:] or problem.key[1] in value

    return [
        replace(problem, key=("local", *problem.key)) if is_overridden(problem) else problem for problem in problems
    ]
