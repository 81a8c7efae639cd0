"""The `stop` verb."""

from contextlib import suppress
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, RegionOption, RunOrSweepArgument
from orchestrator.cli.output import Output

_LOCAL_TIMEOUT_SECONDS = 10  # most local runs have ended by then


def command(
    run: RunOrSweepArgument,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when the run has ended.")] = False,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a run or a sweep for good. A script gets SIGTERM, and 100 s to save."""
    from orchestrator.backends.base import FINAL_STATES
    from orchestrator.cli.named import run_or_sweep
    from orchestrator.runs.run import Run

    out, found = Output(as_json), run_or_sweep(run, region)
    timeout = None if wait else 0 if found.on == "sagemaker" else _LOCAL_TIMEOUT_SECONDS
    if not isinstance(found, Run):
        from orchestrator.cli.sweeps import stop_sweep

        stop_sweep(out, found, timeout)
        return
    try:
        before = found.describe().state
    finally:  # a job that is billing must be stopped even if its run's manifest cannot be read just now
        found.stop()
    with suppress(TimeoutError):
        found.wait(timeout)
    state = found.describe().state
    if before in FINAL_STATES:
        out.say(f"{found.name} had already {before}.")
    elif state in FINAL_STATES:
        out.say(f"{found.name} has {state}.")
    else:
        out.say(
            f"{found.name} is stopping; its script has 100 s to save. `orchestrator status {found.name}` tells more."
        )
    if found.jobs.problem:
        out.warn(found.jobs.problem)
    if as_json:
        out.json(found.status().to_dict())
