"""The `status` verb."""

from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, RunOrSweepArgument
from orchestrator.cli.output import Output

WatchOption = Annotated[
    bool, typer.Option("--watch", "-w", help="Keep it live until the run ends, then exit as submit would.")
]


def command(
    run: RunOrSweepArgument, watch: WatchOption = False, region: RegionOption = None, as_json: JsonOption = False
) -> None:
    """Show a run's state, verdict, metrics, nodes, and useful and lost time; or a sweep's runs."""
    from orchestrator.cli.brief import show_brief, watch_brief
    from orchestrator.cli.named import run_or_sweep
    from orchestrator.runs.report import report_of
    from orchestrator.runs.run import Run

    out, attached = Output(as_json), run_or_sweep(run, region)
    if not isinstance(attached, Run):
        from orchestrator.cli.sweeps import follow_sweep, summarise_sweep

        if watch:
            follow_sweep(out, attached)
        summarise_sweep(out, attached, exit_code=None if watch else 0)
    if watch:
        status = watch_brief(out, attached.jobs).status
        if as_json:
            out.json(status.to_dict())
        raise typer.Exit(status.exit_code)
    if as_json:
        out.json(attached.status().to_dict())
    else:
        show_brief(out, report_of(attached.jobs, brief=True))
