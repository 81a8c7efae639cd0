"""The `schema` verb."""

from typing import Annotated

import typer

from orchestrator.cli.output import Output


def command(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference tables instead.")] = False,
) -> None:
    """Print the job file's JSON Schema, for an editor."""
    from orchestrator.job.spec.schema import json_schema, reference_tables

    if markdown:
        Output().say(reference_tables().rstrip())
    else:
        Output().json(json_schema())
