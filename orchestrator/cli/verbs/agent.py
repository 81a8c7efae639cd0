"""The `agent` verb."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.output import Output
from orchestrator.contract.layout import AGENT_FILE


def command(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="Where to write it.")] = Path(AGENT_FILE),
) -> None:
    """Write the node agent as one zipapp, for jobs that you create yourself."""
    from orchestrator.job.request.agent import build_agent

    file = file / AGENT_FILE if file.is_dir() else file
    file.write_bytes(build_agent())
    file.chmod(0o755)
    Output().say(str(file))
