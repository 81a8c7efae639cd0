"""The `submit` verb."""

from typing import Annotated

import typer

from orchestrator.cli.options import DetachOption, JobArgument, JsonOption, NameOption, SetOption, Where, YesOption
from orchestrator.cli.output import Output
from orchestrator.contract.errors import UsageError
from orchestrator.contract.relaunch import MANIFEST_VARIABLE


def command(
    job_file: JobArgument,
    on: Annotated[Where, typer.Option("--on", help="Where to run it.")] = Where.sagemaker,
    overrides: SetOption = None,
    name: NameOption = None,
    from_run: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="Train on from a copy of this run's checkpoints.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the request, and change nothing.")] = False,
    stage_only: Annotated[
        bool, typer.Option("--stage-only", help="Upload, and print the request for another tool to send.")
    ] = False,
    detach: DetachOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a job, and follow it until it ends."""
    from orchestrator.job.loading import load_job
    from orchestrator.runs.launch import Launch

    if dry_run and stage_only:
        raise UsageError("--dry-run uploads nothing and --stage-only uploads; choose one")
    if stage_only and on != Where.sagemaker:
        raise UsageError(f"--stage-only uploads for SageMaker; with --on {on.value}, --dry-run prints the request")
    out = Output(as_json or dry_run or stage_only)
    job = load_job(job_file, overrides or (), on=on.value)
    if stage_only and ((job.relaunch and job.relaunch.times) or job.notify):
        out.warn("relaunch and notify do not apply to a job that another tool starts")
    with out.progress() as progress:
        launch = Launch.of(job, on.value, name=name, from_run=from_run, dry_run=dry_run, progress=progress)
    if dry_run:
        for warning in launch.submission.warnings:
            out.warn(warning)
        out.json(launch.submission.request)
        return

    from orchestrator.cli.starting import review, start_and_follow

    if not stage_only:
        start_and_follow(out, launch, detach=detach, yes=yes)
    review(out, launch)
    with out.progress() as progress:
        launch.stage(progress)
    request = launch.submission.request
    variables = {name: value for name, value in request["Environment"].items() if name != MANIFEST_VARIABLE}
    out.json({**request, "Environment": variables})  # no manifest is written for it
