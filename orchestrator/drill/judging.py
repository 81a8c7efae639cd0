"""Decides from a drill's events what became of the job's work. No I/O and no clock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from orchestrator.contract.events import Event
from orchestrator.contract.names import name_some
from orchestrator.contract.plan import Plan
from orchestrator.contract.state import RunState
from orchestrator.contract.state.payloads import (
    CheckpointEvent,
    LoadedEvent,
    NoticeEvent,
    PhaseEvent,
    ResumedEvent,
    TypedEvent,
    VerdictEvent,
)
from orchestrator.contract.verdict import Verdict
from orchestrator.drill.faults import FAULTS

LEADER = "algo-1"

TrialOutcome = Literal["resumed", "started-over", "failed", "hung", "missed", "skipped"]

# A script can read a checkpoint and ignore it, so it also counts how much of the job it then does again.
_ENOUGH_COLLECTIVES = 20
_ALL_COLLECTIVES = 0.9
_NO_COLLECTIVES = 0.1  # a script makes some while it starts
_ALL_SECONDS = 0.8
_FINAL_SAVES = 0.85  # a checkpoint after this share of the training protects almost nothing

_SAVE = (
    "The script had saved no checkpoint half-way through. Every few minutes, let rank 0 run\n"
    '    torch.save({"model": ..., "optimizer": ..., "epoch": epoch}, '
    'os.environ["ORCHESTRATOR_CHECKPOINT_DIR"] + "/last.pt")\n'
)
_LOAD = (
    "On every rank, load the checkpoint at the start when there is one, and go on from its epoch. "
    "To be given its path, add to the job file\n"
    '    resume: {from: "last*.pt", args: "--resume ${checkpoint}"}'
)
_TOO_LATE = (
    "Training was over before the fault could be injected. Make the job train for ten seconds or more, "
    "with several checkpoints, with --set."
)


@dataclass(frozen=True)
class TrainingPeriod:
    """One attempt's training, from its first collective."""

    start: float
    end: float | None  # None while it goes on
    stepping: bool
    collectives: int
    saves: list[CheckpointEvent]
    uploaded: int  # how many of those the store has caught up with

    @property
    def seconds(self) -> float:
        return (self.end or self.start) - self.start

    @property
    def useful_saves(self) -> list[CheckpointEvent]:
        """The saves that came early enough to protect some work."""
        return [save for save in self.saves if save.time < self.start + _FINAL_SAVES * self.seconds]


@dataclass
class TrialRecord:
    """What the drill observed of one fault."""

    runs: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # of all those runs
    injected_at: float = math.inf
    stored: list[str] = field(default_factory=list)  # the script's checkpoint files at that time
    completed: bool = False
    failure: Verdict | None = None  # of the last run


@dataclass(frozen=True)
class Trial:
    """One fault, and what came of it."""

    fault: str
    outcome: TrialOutcome
    runs: list[str] = field(default_factory=list)  # the second, if any, was started by `resume`
    noticed_seconds: float | None = None
    verdict: Verdict | None = None
    checkpoint: str | None = None
    lost_seconds: float | None = None
    advice: list[str] = field(default_factory=list)
    model_differences: list[str] | None = None  # the files unlike the baseline's; None unless it resumed

    @property
    def passed(self) -> bool:
        return self.outcome in ("resumed", "skipped")

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "verdict": self.verdict.to_dict() if self.verdict else None, "passed": self.passed}


def last_training(state: RunState) -> TrainingPeriod | None:
    """Return the leader's latest period of training, or None if it has not trained."""
    if LEADER not in state.nodes or not (phase := state.nodes[LEADER].training):
        return None
    saves = [event for event in state.events(CheckpointEvent) if event.time >= phase.entered]
    uploaded = sum(save.commit is not None and save.commit <= phase.uploaded_commit for save in saves)
    start = phase.entered if phase.first_collective is None else phase.first_collective
    return TrainingPeriod(start, phase.ended, phase.first_collective is not None, phase.collectives, saves, uploaded)


def is_due(
    baseline: TrainingPeriod, training: TrainingPeriod, share: float, now: float, *, in_store: bool = False
) -> bool:
    """Return True once this share of the job is done. Any checkpoints are counted, as load cannot shift them."""
    if baseline.useful_saves:
        done = training.uploaded if in_store and baseline.uploaded else len(training.saves)
        return done >= max(1, round(share * len(baseline.useful_saves)))
    return now - training.start >= share * baseline.seconds


def single_checkpoint_warning(baseline: TrainingPeriod, sizes: Mapping[str, int], plan: Plan) -> str | None:
    """Warn of a script that keeps one checkpoint under SageMaker's sync. `sizes` are those of the files it left."""
    if plan.checkpoint_sync != "sagemaker" or len(baseline.saves) < 2:
        return None
    if not 0 < sum(sizes.values()) < 1.5 * (baseline.saves[-1].bytes or 0):
        return None
    names = {save.name for save in baseline.saves}
    if plan.checkpoint_guard and len(names) == 1 and names <= sizes.keys():  # S3 replaces one key in one step
        return None
    return (
        "The script keeps only one checkpoint. SageMaker's sync may remove it from S3, or write over it, before the "
        "next has arrived, and an interruption just then could leave none. Keep two, or add to the job file\n"
        "    checkpoints: {sync: agent}"
    )


def judge(fault: str, record: TrialRecord, baseline: TrainingPeriod, plan: Plan) -> Trial:
    """Decide the outcome of one fault, by comparing the training after it with the baseline."""
    after = RunState.of(event for event in record.events if event.time >= record.injected_at)
    before = last_training(RunState.of(event for event in record.events if event.time < record.injected_at))
    recovered = last_training(after)
    checkpoint = next((event.name or event.matched for event in reversed(after.events(ResumedEvent))), None)
    if record.injected_at == math.inf and record.failure:
        advice = f"The job failed before the fault was injected: [{record.failure.cause}] {record.failure.summary}"
        return Trial(fault, "failed", record.runs, advice=[advice])
    if not after.nodes or before is None or (record.completed and _came_too_late(baseline, recovered)):
        return Trial(fault, "missed", record.runs, advice=[_TOO_LATE])

    noticed = next(
        (event.time - record.injected_at for event in after.events(TypedEvent) if _shows_detection(event)), None
    )
    verdicts = [event.verdict for event in after.events(VerdictEvent)]
    verdicts += [event.verdict for event in after.events(NoticeEvent)]
    trial = Trial(fault, "started-over", record.runs, noticed, next(filter(None, verdicts), None))
    if (failure := record.failure) and failure != trial.verdict and (record.stored or recovered):
        advice = f"After the fault the job failed again: [{failure.cause}] {failure.summary} {failure.advice}"
        return replace(trial, outcome="failed", checkpoint=checkpoint, advice=[advice.strip()])

    if record.completed and recovered and recovered.end:
        trial = replace(trial, lost_seconds=max(0.0, recovered.end - before.start - baseline.seconds))
    elif not record.completed:
        trial = replace(trial, lost_seconds=record.injected_at - before.start)
    unread = next((not event.read for event in reversed(after.events(LoadedEvent))), False)
    if record.completed and recovered and checkpoint and not unread and not _did_it_all_again(baseline, recovered):
        return replace(trial, outcome="resumed", checkpoint=checkpoint)
    if FAULTS[fault].loses_disks and plan.checkpoint_sync == "off":
        advice = "checkpoints.sync is off, so checkpoints end with the nodes' disks. Set it to agent or sagemaker."
        return replace(trial, advice=[advice])
    return replace(trial, advice=[_why_it_started_over(record.stored, plan, checkpoint, unread)])


def _came_too_late(baseline: TrainingPeriod, recovered: TrainingPeriod | None) -> bool:
    """Return True if the job had no training left to do after the fault."""
    if recovered is None:
        return True
    if baseline.collectives >= _ENOUGH_COLLECTIVES and recovered.collectives < _NO_COLLECTIVES * baseline.collectives:
        return True
    return len(baseline.saves) > 1 and not recovered.saves and not _did_it_all_again(baseline, recovered)


def _did_it_all_again(baseline: TrainingPeriod, recovered: TrainingPeriod) -> bool:
    if baseline.collectives >= _ENOUGH_COLLECTIVES:
        return recovered.collectives >= _ALL_COLLECTIVES * baseline.collectives
    if len(baseline.saves) > 2:  # from the first save, which leaves out the time that any start takes
        return _seconds_saving(recovered) >= _ALL_SECONDS * _seconds_saving(baseline)
    return recovered.seconds >= _ALL_SECONDS * baseline.seconds


def _seconds_saving(training: TrainingPeriod) -> float:
    return training.start + training.seconds - training.saves[0].time if training.saves else 0.0


def _why_it_started_over(stored: list[str], plan: Plan, checkpoint: str | None, unread: bool) -> str:
    if not stored:
        return _SAVE + _LOAD
    fault = "never read the checkpoint" if unread else "trained from the start"
    if checkpoint and plan.resume_args:
        return (
            f"The script was given `{' '.join(plan.resume_args)}`, yet {fault}. Let every rank load "
            "the model, the optimizer and the epoch from that file, and go on from that epoch."
        )
    if checkpoint or not plan.resume_from:
        return f"The script saves checkpoints, yet {fault}. {_LOAD}"
    return (
        f"resume.from is {plan.resume_from}, which matched no complete checkpoint; "
        f"the script writes {name_some(stored)}."
    )


def _shows_detection(event: TypedEvent) -> bool:
    match event:
        case NoticeEvent(suspicious=True) | VerdictEvent() | PhaseEvent(phase="stopping"):
            return True
    return False
