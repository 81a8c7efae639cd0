"""The `list` verb."""

import time
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, Where
from orchestrator.cli.output import Output, Part
from orchestrator.contract.durations import format_duration


def command(
    on: Annotated[Where, typer.Option("--on", help="Whose runs to list.")] = Where.sagemaker,
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="How many to list at most.")] = 200,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from orchestrator.backends.machine.folder import RunFolder
    from orchestrator.cli.summary import STATE_STYLES
    from orchestrator.runs.api import list_runs
    from orchestrator.runs.status import listing_entry

    out = Output(as_json)
    if on == Where.sagemaker and RunFolder.all():
        out.note(("This machine has runs of its own; --on local and --on compose list those.", "dim"))
    runs = list_runs(on.value, limit=limit + 1, region=region)
    rows: list[list[Part]] = [
        [
            run.name,
            (run.state, STATE_STYLES[run.state]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created)),
            format_duration(max(0, (run.ended or time.time()) - run.created)),
        ]
        for run in runs[:limit]
    ]
    if as_json:
        out.json([listing_entry(run, on.value) for run in runs[:limit]])
    elif rows:
        out.table(rows, header=("NAME", "STATE", "CREATED", "TIME"))
    else:
        out.note(f"No runs on {on.value}.")
    if len(runs) > limit:
        out.note((f"These are the newest {limit}; --limit shows more.", "dim"))
