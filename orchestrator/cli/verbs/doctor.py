"""The `doctor` verb."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import JobRegionOption, JsonOption, SetOption, YesOption, optional_job
from orchestrator.cli.output import Output
from orchestrator.contract.errors import UsageError

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def command(
    job_file: Annotated[Path | None, typer.Argument(metavar="JOB.yaml", help="Also check this job's needs.")] = None,
    with_job: Annotated[
        bool, typer.Option("--job", help="Run a small paid job instead, and show what held on the real SageMaker.")
    ] = False,
    instance: Annotated[
        str | None, typer.Option(metavar="TYPE", help="With --job: its type. A GPU type also checks NCCL and EFA.")
    ] = None,
    region: JobRegionOption = None,
    overrides: SetOption = None,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check this machine and the AWS account, with a fix for each miss."""
    out = Output(as_json)
    if with_job:
        from orchestrator.cli.checkup import job_to_borrow_from, run_checkup

        run_checkup(out, job_to_borrow_from(job_file, overrides or []), instance, region, yes=yes)
    if instance is not None:
        raise UsageError("--instance is for --job; to check a job file on another type, use --set instance=TYPE")

    from orchestrator.doctor import examine

    checks = []
    for check in examine(optional_job(job_file, overrides, on="sagemaker"), region):
        checks.append(check)
        label = f"{check.subject:15} "
        out.say((f"{check.state:8} ", _STYLES[check.state]), label, check.detail.replace("\n", "\n" + " " * 25))
    if as_json:
        out.json([asdict(check) for check in checks])
    if any(check.state == "failed" for check in checks):
        raise typer.Exit(1)
