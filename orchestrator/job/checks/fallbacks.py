"""The jobs that the entries of `relaunch.fallback` make of a job, and their mistakes."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.job.checks.keys import key_problems
from orchestrator.job.checks.request import request_problems
from orchestrator.job.spec.model import Job, as_tree
from orchestrator.job.spec.overrides import with_keys
from orchestrator.job.spec.problems import Problem, format_key
from orchestrator.job.spec.validation import Validated, validate

# A later job keeps the run's code, image, inputs and checkpoints, so a fallback may change only these.
FALLBACK_KEYS = (
    *("instance", "spot", "nodes", "procs_per_node", "training_plan", "warm_pool", "volume_size"),
    *("max_runtime", "max_wait", "max_pending", "hyperparameters", "env"),
)


def fallback_jobs(job: Job) -> list[Job]:
    """Return the job with the first entry applied, with the first two, and so on."""
    return [validated.job for validated in _apply_in_turn(job)]


def fallback_problems(job: Job, on: str) -> Iterator[Problem]:
    """Yield the mistakes of the first entry that has any. The job itself must have none."""
    entries = job.relaunch.fallback if job.relaunch else []
    for index, (entry, validated) in enumerate(zip(entries, _apply_in_turn(job), strict=True)):
        allowed = f"cannot be in a fallback, whose keys are {', '.join(FALLBACK_KEYS)}"
        problems = [Problem((key,), allowed) for key in entry if key not in FALLBACK_KEYS] or validated.problems
        problems = problems or [*key_problems(validated.job, on), *request_problems(validated.job)]
        for problem in problems:
            if problem.key[0] in entry:
                yield replace(problem, key=("relaunch", "fallback", index, *problem.key))
            else:
                message = f"with this entry and those before it, {format_key(problem.key)} {problem.message}"
                yield Problem(("relaunch", "fallback", index), message)
        if problems:
            return


def _apply_in_turn(job: Job) -> Iterator[Validated]:
    tree = as_tree(job)
    for entry in job.relaunch.fallback if job.relaunch else ():
        tree = with_keys(tree, entry)
        yield validate(tree)
