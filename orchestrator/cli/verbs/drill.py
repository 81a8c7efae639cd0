"""The `drill` verb."""

from typing import Annotated

import typer

from orchestrator.cli.options import JobArgument, JsonOption, SetOption
from orchestrator.cli.output import Output
from orchestrator.contract.durations import parse_duration
from orchestrator.contract.errors import UsageError
from orchestrator.contract.names import name_some


def command(
    job_file: JobArgument,
    on: Annotated[str, typer.Option("--on", metavar="local|compose", help="Where to run it.")] = "local",
    overrides: SetOption = None,
    faults: Annotated[
        list[str] | None,
        typer.Option(
            "--fault",
            metavar="NAME",
            help="Only kill-rank, stall-rank, freeze-node, kill-node, stop or spot. May be repeated.",
        ),
    ] = None,
    hang_timeout: Annotated[
        str, typer.Option("--hang-timeout", metavar="TIME", help="Wait this long for a hang, if the job waits longer.")
    ] = "15s",
    as_json: JsonOption = False,
) -> None:
    """Prove on this machine that a job survives faults.

    Runs the job once as it is and once per fault, and exits with 100 if a fault would cost it its work.
    """
    from orchestrator.cli.summary import show_next_commands, show_status
    from orchestrator.cli.trials import show_trials
    from orchestrator.drill.faults import FAULTS
    from orchestrator.drill.trials import Drill
    from orchestrator.job.loading import load_job
    from orchestrator.runs.status import EXIT_CODES

    if on not in ("local", "compose"):
        raise UsageError(f"a drill runs on this machine, so --on is local or compose, not {on}")
    if unknown := set(faults or ()) - FAULTS.keys():
        raise UsageError(f"there is no fault {name_some(unknown)}; choose from {', '.join(FAULTS)}")
    try:
        parse_duration(hang_timeout)
    except ValueError as error:
        raise UsageError(f"--hang-timeout: {error}") from error

    out, trials = Output(as_json), []
    job = load_job(job_file, overrides or (), on=on)
    with out.progress() as progress:
        drill = Drill(job, on, hang_timeout, progress)
        out.note(("==> ", "bold blue"), "Running the job without a fault")
        status = drill.run_baseline()
        for name in dict.fromkeys(faults or FAULTS) if status.state == "completed" else ():
            out.note(("==> ", "bold blue"), f"Running it with {name}")
            trials.append(drill.trial(FAULTS[name]))
            if trials[-1].outcome == "missed":  # the others would miss too
                break

    passed = bool(trials) and all(trial.passed for trial in trials)
    out.note()
    if trials:
        show_trials(out, trials, drill.warnings, passed)
        if drill.job.hang_timeout != job.hang_timeout and any(FAULTS[trial.fault].hangs for trial in trials):
            out.say((f"hang_timeout was {hang_timeout} in this drill; the job's own is {job.hang_timeout}.", "dim"))
    else:
        out.say(("The job does not complete even without a fault, so none was tried.", "bold red"))
        show_status(out, status)
        show_next_commands(out, status)
    if as_json:
        results = [trial.to_dict() for trial in trials]
        out.json({"passed": passed, "baseline": status.to_dict(), "faults": results, "warnings": drill.warnings})
    raise typer.Exit(0 if passed else EXIT_CODES["failed"])
