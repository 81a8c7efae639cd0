"""The `report` verb."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, RunArgument
from orchestrator.cli.output import Output

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write the page. Default: RUN.html.")
]


def command(
    run: RunArgument, output: OutputOption = None, region: RegionOption = None, as_json: JsonOption = False
) -> None:
    """Write one HTML page that shows where a run's time and money went."""
    from orchestrator.runs.lookup import find_run
    from orchestrator.runs.report import report_of

    out, report = Output(as_json), report_of(find_run(run, region))
    path = output or Path()
    path = report.save(path / f"{report.status.name}.html" if path.is_dir() else path)
    for note in report.status.notes:
        out.warn(note)
    if as_json:
        out.json({**report.to_dict(), "file": str(path)})
    else:
        out.say(str(path))
