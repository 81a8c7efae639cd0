"""`doctor --job`: the price, the question, and the table."""

import math
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import typer

from orchestrator.cli.output import Output
from orchestrator.contract.durations import format_duration
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.doctor.checks import Checkup
from orchestrator.doctor.running import BORROWED_KEYS, JOB_FILE, Cost, DoctorJob
from orchestrator.job.loading import load_job
from orchestrator.job.spec.model import Job

_STYLES = {"held": "green", "differed": "bold red", "observed": "blue", "not checked": "dim"}
_INTERRUPTED = 130


def job_to_borrow_from(job_file: Path | None, overrides: list[str]) -> Job:
    """Load the job whose role, bucket and network the doctor's job uses."""
    for override in overrides:
        key = override.partition("=")[0].strip()
        if not any(f"{key}.".startswith(f"{borrowed}.") for borrowed in BORROWED_KEYS):
            raise UsageError(f"with --job, --set takes only {', '.join(BORROWED_KEYS)}; for the type, use --instance")
    return load_job(job_file or JOB_FILE, overrides, on="sagemaker")


def run_checkup(out: Output, like: Job, instance: str | None, region: str | None, *, yes: bool) -> NoReturn:
    """Show the price, ask, run the doctor's job, show its table, and exit."""

    def show_progress(label: str, done: int, total: int | None) -> None:
        if total is None:  # the uploads are too small for a bar
            out.note((label, "yellow" if label.startswith("warning: ") else "dim"))

    doctor = DoctorJob(like, instance=instance, region=region, progress=show_progress)
    out.note(("Checking the bucket, image and quotas", "dim"))
    interrupted = False
    if cost := doctor.review():
        _show_cost(out, doctor, cost)
        if not yes and not (sys.stdin and sys.stdin.isatty()):
            raise OrchestratorError("nothing was started, as there is no terminal to ask on; add -y to start it")
        if not (yes or out.confirm("Start it?")):
            raise OrchestratorError("nothing was started")
        try:
            with _signals_as_ctrl_c():
                doctor.run()
        except KeyboardInterrupt:
            interrupted = True
    checkup = doctor.checkup()
    _show_checkup(out, checkup)
    if (job := doctor.facts.description) and job.state == "failed":
        out.note(f"`orchestrator status {job.name}` has the evidence and the fix, with nothing hidden.")
    raise typer.Exit(_INTERRUPTED if interrupted else int(not checkup.passed))


def _show_cost(out: Output, doctor: DoctorJob, cost: Cost) -> None:
    usual, most = format_duration(cost.usual_seconds), format_duration(cost.most_seconds)
    if (hourly := cost.dollars_per_hour) is None:
        price = f"NOT KNOWN, as AWS gave none; you pay for both instances for about {usual}, and at most {most}"
    else:
        dollars = [math.ceil(hourly * seconds / 36) / 100 for seconds in (cost.usual_seconds, cost.most_seconds)]
        price = f"about ${dollars[0]:,.2f} ({usual}), at most ${dollars[1]:,.2f} ({most}), for the instances on demand"
    rows = {"job": f"2 x {doctor.facts.instance} in {doctor.facts.region}", "price": price}
    out.table([[(label, "dim"), value] for label, value in rows.items()])


def _show_checkup(out: Output, checkup: Checkup) -> None:
    release = version("sagemaker-orchestrator")
    out.say()
    out.say((f"orchestrator {release}, {checkup.name}: 2 x {checkup.instance} in {checkup.region}", "bold"))
    out.table([[(row.result, _STYLES[row.result]), row.subject, row.detail] for row in checkup.rows])
    counts: Counter[str] = Counter(row.result for row in checkup.rows)
    out.say((", ".join(f"{counts[result]} {result}" for result in _STYLES), "bold"))
    if out.as_json:
        out.json({"version": release, **checkup.to_dict()})


@contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """Make `kill` and a closed terminal stop the job as Ctrl-C does. An ignored signal, as under nohup, stays so."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
