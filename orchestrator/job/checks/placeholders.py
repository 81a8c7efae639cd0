"""Checks of the `${...}` placeholders in a job's steps, artifacts and resume arguments."""

from collections.abc import Iterator

from orchestrator.contract.commands import WORD_PLACEHOLDERS, placeholders_in
from orchestrator.job.spec.model import Job
from orchestrator.job.spec.problems import Key, Problem, nearest


def placeholder_problems(job: Job) -> Iterator[Problem]:
    """Yield a problem for each placeholder that is unclosed, unknown, or not allowed where it stands."""
    known = job.placeholders
    in_steps = known | set(WORD_PLACEHOLDERS)
    places: list[tuple[Key, list[str], set[str]]] = [
        (("prepare",), job.prepare, in_steps),
        (("train",), job.train, in_steps),
        (("finalize",), job.finalize, in_steps),
        (("artifacts",), job.artifacts, known),
        (("resume", "args"), job.resume.args if job.resume else [], in_steps | {"checkpoint"}),
    ]
    for key, words, allowed in places:
        for word in dict.fromkeys(words):
            try:
                names = placeholders_in(word)
            except ValueError as error:
                yield Problem(key, str(error))
                continue
            for name in dict.fromkeys(names):
                if name not in allowed:
                    section = {"inputs": "inputs", "hp": "hyperparameters"}.get(name.partition(".")[0])
                    yield Problem(key, _unknown(name, allowed, job), depends_on=(section,) if section else ())
                elif name in WORD_PLACEHOLDERS and word != f"${{{name}}}":
                    yield Problem(key, f"${{{name}}} becomes several words, so it must stand alone")


def _unknown(name: str, allowed: set[str], job: Job) -> str:
    if name == "checkpoint":
        return "${checkpoint} is known only in resume.args; did you mean ${checkpoint_dir}?"
    if name == "tensorboard_dir":
        return "${tensorboard_dir} needs `tensorboard: true`; add it"
    if name.startswith("hp.") and name[3:] in job.hyperparameters:
        return f"${{{name}}} has no value, as that hyperparameter is null; give it one"
    meant = nearest(name, allowed)
    advice = f"did you mean ${{{meant}}}?" if meant else "write $$ for a plain $"
    return f"unknown placeholder ${{{name}}}; {advice}"
