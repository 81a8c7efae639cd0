"""The `init` verb."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.output import Output


def command(
    script: Annotated[
        Path | None, typer.Argument(metavar="[script.py]", help="Default: train.py, which is written if it is missing.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Write a commented job file that runs a script."""
    from orchestrator.job.starter import starter_warnings, write_starter

    out = Output()
    for path in write_starter(output, script):
        out.say(f"wrote {path}")
    for warning in starter_warnings(output):
        out.warn(warning)
    out.say("Next: ", (f"orchestrator submit {shlex.quote(str(output))} --on local", "bold"))
