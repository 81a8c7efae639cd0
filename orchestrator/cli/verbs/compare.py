"""The `compare` verb."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption
from orchestrator.cli.output import Output

OutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", dir_okay=False, help="Also write a page with the curves overlaid."),
]


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN|SWEEP...", help="The runs and sweeps to compare.")],
    by: Annotated[str | None, typer.Option("--by", metavar="METRIC", help="Put the lowest last value first.")] = None,
    highest: Annotated[bool, typer.Option("--max", help="With --by: put the highest first.")] = False,
    output: OutputOption = None,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show runs side by side: the settings that differ, and the metrics."""
    from orchestrator.cli.sweeps import show_comparison
    from orchestrator.runs.api import compare

    out, comparison = Output(as_json), compare(*runs, by=by, max=highest, region=region)
    if output:
        out.note(f"wrote {comparison.save(output)}")
    if as_json:
        out.json(comparison.to_list())
    else:
        show_comparison(out, comparison)
    for note in comparison.notes:
        out.warn(note)
