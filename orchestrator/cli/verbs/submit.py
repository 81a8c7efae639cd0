"""The `submit` verb."""

from orchestrator.cli import options
from orchestrator.cli.output import Output


def command(
    job_file: options.JobArgument,
    on: options.OnOption = options.Where.sagemaker,
    overrides: options.SetOption = None,
    name: options.NameOption = None,
    from_run: options.FromOption = None,
    dry_run: options.DryRunOption = False,
    stage_only: options.StageOnlyOption = False,
    detach: options.DetachOption = False,
    stop_on_cancel: options.StopOnCancelOption = False,
    yes: options.YesOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Run a job, and follow it until it ends."""
    from orchestrator.job.loading import load_job
    from orchestrator.runs.launch import Launch

    options.check_start_options(
        on, dry_run=dry_run, stage_only=stage_only, detach=detach, stop_on_cancel=stop_on_cancel
    )
    out = Output(as_json or dry_run or stage_only)
    job = load_job(job_file, overrides or (), on=on.value)
    if stage_only and ((job.relaunch and job.relaunch.times) or job.notify):
        out.warn("relaunch and notify do not apply to a job that another tool starts")
    with out.progress() as progress:
        launch = Launch.of(job, on.value, name=name, from_run=from_run, dry_run=dry_run, progress=progress)
    if dry_run:
        for warning in launch.warnings:
            out.warn(warning)
        out.json(launch.submission.request)
        return

    from orchestrator.cli.starting import review, start_and_follow

    if not stage_only:
        start_and_follow(out, launch, detach=detach, yes=yes, stop_on_cancel=stop_on_cancel)
    review(out, launch)
    with out.progress() as progress:
        launch.stage(progress)
    out.json(launch.staged_request())
