"""A drill's result: a row for each fault, and what to add to the script."""

from orchestrator.cli.output import Output, Part
from orchestrator.cli.summary import name_checkpoint
from orchestrator.contract.durations import format_duration
from orchestrator.contract.names import name_ranks, name_some
from orchestrator.drill.judging import Trial

_OUTCOMES = {
    "started-over": "started over",
    "failed": "failed",
    "hung": "hung until stopped",
    "missed": "ended too soon to tell",
    "skipped": "skipped",
}


def show_trials(out: Output, trials: list[Trial], warnings: list[str], passed: bool) -> None:
    out.table([_row(trial) for trial in trials], header=("FAULT", "NOTICED AFTER", "BLAMED", "THEN", "TIME LOST"))
    for advice in dict.fromkeys(advice for trial in trials for advice in trial.advice):
        out.say()
        out.say(advice, wrap=True)
    for warning in warnings:
        out.say()
        out.say(("warning: ", "bold yellow"), warning, wrap=True)
    out.say()
    if passed:
        out.say(("The job keeps its work through these faults.", "bold green"))
        return
    failed = [trial for trial in trials if not trial.passed]
    proven = any(trial.outcome in ("started-over", "failed") for trial in failed)
    out.say(("The job would lose its work." if proven else "The job did not pass.", "bold red"))
    out.say((f"To see what happened: orchestrator logs {failed[0].runs[-1]}", "dim"))


def _row(trial: Trial) -> list[Part]:
    blamed = "-"
    if verdict := trial.verdict:
        culprits = [name_ranks(verdict.ranks) if verdict.ranks else "", name_some(verdict.nodes)]
        blamed = f"{' on '.join(filter(None, culprits)) or 'nobody'} ({verdict.cause})"
    source = name_checkpoint(trial.checkpoint or "")
    then = _OUTCOMES.get(trial.outcome, f"resumed from {source}" + (", by `resume`" if len(trial.runs) > 1 else ""))
    return [
        trial.fault,
        "-" if trial.noticed_seconds is None else f"{trial.noticed_seconds:.1f}s",
        blamed,
        (f"{then}; model differs", "yellow") if trial.model_differences else (then, "green" if trial.passed else "red"),
        "-" if trial.lost_seconds is None else format_duration(trial.lost_seconds),
    ]
