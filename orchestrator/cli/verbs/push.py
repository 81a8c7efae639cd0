"""The `push` verb."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import JobRegionOption, JsonOption, SetOption, optional_job
from orchestrator.cli.output import Output


def command(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="JOB.yaml", help="The job whose Dockerfile or requirements to build.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="Push this image of this machine, and build nothing.")] = None,
    base: Annotated[
        str | None, typer.Option(help="The image to build on. Default: the job's, else AWS's PyTorch image.")
    ] = None,
    repository: Annotated[
        str | None, typer.Option(help="Created if needed. Default: the one from `setup`, else orchestrator/JOB.")
    ] = None,
    tag: Annotated[str | None, typer.Option(help="Default: the job's name and the image's id.")] = None,
    region: JobRegionOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build an image, push it to ECR, and print its URI by digest."""
    from orchestrator.aws.clients import Aws
    from orchestrator.images.push import push_job_image

    job = optional_job(job_file, overrides)
    aws = Aws(region or (job.region if job else None))
    out = Output(as_json)
    with out.progress() as progress:
        pushed = push_job_image(job, aws, progress, image=image, base=base, repository=repository, tag=tag)
    for warning in pushed.warnings:
        out.warn(warning)
    if as_json:
        out.json(asdict(pushed))
    else:
        out.say(pushed.uri)
