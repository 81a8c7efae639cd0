"""Arguments and options that several verbs share."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.contract.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.job.spec.model import Job


class Where(str, Enum):
    """The choices of `--on`."""

    sagemaker = "sagemaker"
    local = "local"
    compose = "compose"


JobArgument = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A local run's name, or any SageMaker training job's.")]
RunOrSweepArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A local run's name, any SageMaker training job's, or a sweep's.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="a.b=c", help="Override a key of the job file. May be repeated.")
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="RUN", help="The run's name. Default: the job's name and the time.")
]
DetachOption = Annotated[bool, typer.Option("--detach", "-d", help="Return as soon as the run has started.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending money.")]
OnOption = Annotated[Where, typer.Option("--on", help="Where to run it.")]
FromOption = Annotated[
    str | None, typer.Option("--from", metavar="RUN", help="Train on from a copy of this run's checkpoints.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the request, and change nothing.")]
StageOnlyOption = Annotated[
    bool, typer.Option("--stage-only", help="Upload, and print the request for another tool to send.")
]
StopOnCancelOption = Annotated[
    bool, typer.Option("--stop-on-cancel", help="Stop it if this command gets Ctrl-C, SIGTERM or SIGHUP, as from CI.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout, and all else on stderr.")]
RegionOption = Annotated[
    str | None, typer.Option("--region", metavar="REGION", help="Where to look on AWS. Default: the profile's.")
]
JobRegionOption = Annotated[
    str | None, typer.Option("--region", metavar="REGION", help="Default: the job's, else the AWS profile's.")
]


def check_start_options(
    on: Where = Where.sagemaker, *, detach: bool, stop_on_cancel: bool, dry_run: bool = False, stage_only: bool = False
) -> None:
    if dry_run and stage_only:
        raise UsageError("--dry-run uploads nothing and --stage-only uploads; choose one")
    if stage_only and on != Where.sagemaker:
        raise UsageError(f"--stage-only uploads for SageMaker; with --on {on.value}, --dry-run prints the request")
    if detach and stop_on_cancel:
        raise UsageError("--detach returns at once, so there is nothing to cancel; drop it or --stop-on-cancel")


def optional_job(job_file: Path | None, overrides: list[str] | None, on: str | None = None) -> "Job | None":
    """Load the job file of a verb that also works without one."""
    from orchestrator.job.loading import load_job

    if overrides and not job_file:
        raise UsageError("--set changes a job file; name one")
    return load_job(job_file, overrides or (), on=on) if job_file else None
