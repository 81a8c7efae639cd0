"""The `status` verb."""

from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, RunArgument
from orchestrator.cli.output import Output

WatchOption = Annotated[
    bool, typer.Option("--watch", "-w", help="Keep it live until the run ends, then exit as submit would.")
]


def command(
    run: RunArgument, watch: WatchOption = False, region: RegionOption = None, as_json: JsonOption = False
) -> None:
    """Show a run's state, verdict, metrics, nodes, and useful and lost time."""
    from orchestrator.cli.brief import show_brief, watch_brief
    from orchestrator.runs.api import attach
    from orchestrator.runs.report import report_of

    out, attached = Output(as_json), attach(run, region=region)
    if watch:
        status = watch_brief(out, attached.jobs).status
        if as_json:
            out.json(status.to_dict())
        raise typer.Exit(status.exit_code)
    if as_json:
        out.json(attached.status().to_dict())
    else:
        show_brief(out, report_of(attached.jobs, brief=True))
