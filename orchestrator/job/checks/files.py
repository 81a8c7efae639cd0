"""Checks that the files and folders which a job names exist, would reach the node, and would work on it."""

import os
from collections.abc import Iterator

from orchestrator.job.checks.paths import why_missing
from orchestrator.job.checks.requirements import requirement_problems
from orchestrator.job.checks.scripts import missing_scripts, script_problems
from orchestrator.job.spec.model import BuiltImage, Job
from orchestrator.job.spec.problems import Problem


def file_problems(job: Job, on: str) -> Iterator[Problem]:
    """Yield the problems with files that are certain to fail the job."""
    for name, data in job.inputs.items():
        if data.folder and not os.path.exists(data.folder):
            yield Problem(("inputs", name), why_missing(data.folder, "folder"))
    if isinstance(job.image, BuiltImage) and on != "local":
        if job.image.dockerfile and not os.path.isfile(job.image.dockerfile):
            yield Problem(("image", "dockerfile"), why_missing(job.image.dockerfile, "file"))
        elif job.image.context and not os.path.isdir(job.image.context):
            yield Problem(("image", "context"), why_missing(job.image.context, "folder"))
    if job.source and not os.path.isdir(job.source):
        yield Problem(("source",), why_missing(job.source, "folder"))
        return
    yield from missing_scripts(job, on)
    yield from (problem for problem in content_problems(job) if problem.is_certain)


def content_problems(job: Job) -> Iterator[Problem]:
    """Yield the problems within the requirements and the steps' scripts, whether certain or not."""
    yield from requirement_problems(job)
    yield from script_problems(job)
