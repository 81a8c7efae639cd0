"""The `list` verb."""

import time
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, Where
from orchestrator.cli.output import Output, Part
from orchestrator.contract.durations import format_duration
from orchestrator.contract.verdict import shorten


def command(
    on: Annotated[Where, typer.Option("--on", help="Whose runs to list.")] = Where.sagemaker,
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="How many to list at most.")] = 200,
    name: Annotated[str | None, typer.Option("--name", metavar="GLOB", help="Only names such as 'lr-*'.")] = None,
    state: Annotated[
        list[str] | None, typer.Option("--state", metavar="S", help="Only runs in this state. May be repeated.")
    ] = None,
    since: Annotated[str | None, typer.Option("--since", metavar="TIME", help="Only the last 7d, say.")] = None,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first, with the hyperparameters in which they differ."""
    from orchestrator.backends.machine.folder import RunFolder
    from orchestrator.cli.summary import STATE_STYLES
    from orchestrator.runs.api import list_runs
    from orchestrator.runs.record import differing_keys
    from orchestrator.runs.status import listing_entry

    out = Output(as_json)
    if on == Where.sagemaker and RunFolder.all():
        out.note(("This machine has runs of its own; --on local and --on compose list those.", "dim"))
    runs = list_runs(on.value, limit=limit + 1, region=region, name=name, state=state, since=since)
    settings = [run.request.get("HyperParameters", {}) for run in runs[:limit]]
    varied = set(differing_keys(settings, absence_counts=False))
    rows: list[list[Part]] = [
        [
            run.name,
            (run.state, STATE_STYLES[run.state]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created)),
            format_duration(max(0, (run.ended or time.time()) - run.created)),
            shorten(" ".join(f"{key}={value}" for key, value in own.items() if key in varied), 80),
        ]
        for run, own in zip(runs, settings, strict=False)
    ]
    if as_json:
        known = [own if run.request else None for run, own in zip(runs, settings, strict=False)]
        out.json(
            [{**listing_entry(run, on.value), "hyperparameters": own} for run, own in zip(runs, known, strict=False)]
        )
    elif rows:
        out.table(rows, header=("NAME", "STATE", "CREATED", "TIME", "HYPERPARAMETERS" * bool(varied)))
    else:
        out.note(f"No {'such ' * bool(name or state or since)}runs on {on.value}.")
    if len(runs) > limit:
        out.note((f"These are the newest {limit}; --limit shows more.", "dim"))
