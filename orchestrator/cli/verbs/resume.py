"""The `resume` verb."""

from orchestrator.cli.options import (
    DetachOption,
    JsonOption,
    NameOption,
    RegionOption,
    RunArgument,
    SetOption,
    StopOnCancelOption,
    YesOption,
    check_start_options,
)
from orchestrator.cli.output import Output


def command(
    run: RunArgument,
    overrides: SetOption = None,
    name: NameOption = None,
    detach: DetachOption = False,
    stop_on_cancel: StopOnCancelOption = False,
    yes: YesOption = False,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a stopped or failed run from its checkpoints.

    The new run has the same code and image, and a copy of the checkpoints. The original is not touched.
    """
    from orchestrator.cli.starting import start_and_follow
    from orchestrator.runs.launch import Launch
    from orchestrator.runs.lookup import find_run

    check_start_options(detach=detach, stop_on_cancel=stop_on_cancel)
    launch = Launch.resuming(find_run(run, region), overrides or (), name=name)
    start_and_follow(Output(as_json), launch, detach=detach, yes=yes, stop_on_cancel=stop_on_cancel)
