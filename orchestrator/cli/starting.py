"""What `submit` and `resume` share: show the plan, confirm, start, follow, and sum up."""

from contextlib import suppress
from typing import NoReturn

import typer

from orchestrator.backends.base import FINAL_STATES, LogLine, Phase, Review
from orchestrator.backends.machine.backend import MachineBackend
from orchestrator.cli.logview import show_line
from orchestrator.cli.output import Output
from orchestrator.cli.summary import show_next_commands, show_status
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.events import Event
from orchestrator.contract.state import RunState
from orchestrator.runs.launch import Launch
from orchestrator.runs.run import Run
from orchestrator.runs.status import current_status

_INTERRUPTED = 130


def review(out: Output, launch: Launch) -> Review:
    """Run the checks that come before any money is spent, and show their warnings."""
    for warning in launch.submission.warnings:
        out.warn(warning)
    if launch.on == "sagemaker":  # the quotas are thousands, and can only be listed
        out.note(("Checking the bucket, inputs, image and quotas", "dim"))
    outcome = launch.review()
    for warning in outcome.warnings:
        out.warn(warning)
    return outcome


def start_and_follow(out: Output, launch: Launch, *, detach: bool, yes: bool) -> NoReturn:
    """Start the run, follow it unless detached, and exit with its code."""
    outcome = review(out, launch)
    if launch.on == "sagemaker":
        from orchestrator.cli.plan import show_plan  # it imports botocore, which is slow

        show_plan(out, launch, outcome.dollars_per_hour)
        if outcome.unwatched:
            out.warn(f"nobody will be watching: {outcome.unwatched}" if detach else outcome.unwatched)
        if not (yes or out.confirm("Start it?")):
            raise OrchestratorError("nothing was started")
    with out.progress() as progress:
        launch.stage(progress)
    try:
        run = Run.of(launch.start(detach=detach))
    except KeyboardInterrupt:
        name = launch.submission.name
        out.warn(f"{name} may have started; `orchestrator status {name}` tells, and `orchestrator stop {name}` ends it")
        raise
    printer = _RunPrinter(out, run, outcome.unwatched)
    try:
        resumed = f", from the checkpoints of {launch.origin.name}" if launch.origin else ""
        out.say("Started ", (run.name, "bold"), f" on {run.on}{resumed}")
        if detach:
            _summarise_and_exit(out, run, RunState(), exit_code=0)
        printer.follow()
    except KeyboardInterrupt:
        printer.leave()
        _summarise_and_exit(out, run, printer.state, _INTERRUPTED)
    except (OrchestratorError, OSError):
        _warn_still_billing(out, run, outcome.unwatched)
        raise
    _summarise_and_exit(out, run, printer.state)


class _RunPrinter:
    """Prints a run's phases, lines and warnings as they come, and keeps its state."""

    def __init__(self, out: Output, run: Run, unwatched: str | None) -> None:
        self.state = RunState()
        self._unwatched = unwatched
        self._out = out
        self._run = run
        self._seen_lines = 0
        self._seen_phases: set[Phase] = set()

    def follow(self) -> None:
        """Print until the run ends. Called again after Ctrl-C, it goes on where it was."""
        description = self._run.describe()
        lines = 0
        for item in self._run.follow():
            if isinstance(item, Phase):
                if item not in self._seen_phases:
                    self._seen_phases.add(item)
                    elapsed = format_duration(max(0, item.start - description.created))
                    message = f": {item.message}" if item.message else ""
                    self._out.say((f"==> {item.name}", "bold blue"), message, (f" ({elapsed})", "dim"))
            elif isinstance(item, LogLine | Event):
                lines += 1
                if lines > self._seen_lines:
                    self._seen_lines = lines
                    if isinstance(item, LogLine):
                        show_line(self._out, item, description.nodes)
                    else:
                        self.state.apply(item)
            else:
                self._out.verdict(item, "yellow")

    def leave(self) -> None:
        """Handle Ctrl-C: detach from a run on SageMaker, or stop a run on this machine."""
        backend = self._run.backend
        if not isinstance(backend, MachineBackend):
            _warn_still_billing(self._out, self._run, self._unwatched)
            return
        try:
            self._run.stop()
            self._out.note(("\nStopping; the script may save first. Press Ctrl-C again to end it at once.", "yellow"))
            self.follow()
        except KeyboardInterrupt:
            backend.stop(self._run.jobs.latest, grace=0)
            self._run.wait()


def _warn_still_billing(out: Output, run: Run, unwatched: str | None) -> None:
    if run.on == "sagemaker":
        out.note()
        out.warn(f"detached: {run.name} goes on, and is still billing; `orchestrator stop {run.name}` ends it")
        if unwatched:
            out.warn(f"nobody is watching: {unwatched}")


def _summarise_and_exit(out: Output, run: Run, state: RunState, exit_code: int | None = None) -> NoReturn:
    status, can_resume = current_status(run.jobs, run.describe(), state), False
    with suppress(OrchestratorError):  # it is only a hint
        can_resume = status.state in FINAL_STATES and run.can_resume()
    out.say()
    show_status(out, status)
    show_next_commands(out, status, can_resume)
    if out.as_json:
        out.json(status.to_dict())
    raise typer.Exit(status.exit_code if exit_code is None else exit_code)
