"""Diagnosis of a run, or of logs in files."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path

from orchestrator.backends.base import Description
from orchestrator.contract.errors import OrchestratorError, UsageError
from orchestrator.contract.state import RunState
from orchestrator.contract.verdict import Verdict
from orchestrator.postmortem import diagnose_logs
from orchestrator.postmortem.logfiles import logs_in, looks_like_text, read_text
from orchestrator.runs.run import Run
from orchestrator.runs.status import blame_checkpoint_sync, is_internal_error, status_of

STDIN = "-"


def diagnose(*sources: Run | str | PathLike[str], region: str | None = None) -> Verdict:
    """Takes one run or its name, or any number of files and folders, which are read as the logs of one job."""
    paths = [source for source in sources if not isinstance(source, Run)]
    if len(sources) == 1 and isinstance(sources[0], Run):
        return diagnose_run(sources[0])
    if len(paths) < len(sources):
        raise UsageError("a run is diagnosed alone; give one run, or files and folders of logs")
    if len(sources) == 1 and isinstance(sources[0], str) and _names_a_run(sources[0]):
        from orchestrator.runs.lookup import attach

        return diagnose_run(attach(sources[0], region=region))
    names = [name for path in paths for name in _files_of(fspath(path))]
    verdict = diagnose_logs((name, _read(name)) for name in dict.fromkeys(names))
    if verdict.cause == "none" and not any(name == STDIN or looks_like_text(Path(name)) for name in names):
        return Verdict("unknown", f"{names[0]} is not text.", advice="Unpack it first; only gzip is read as it is.")
    return verdict


def diagnose_run(run: Run) -> Verdict:
    description, problems = run.describe(), list[str]()
    logs = [("log", _run_lines(run, problems)), ("platform", _platform_lines(description))]
    verdict = blame_checkpoint_sync(description, diagnose_logs(logs))
    if is_internal_error(description.failure_reason):
        # That is a fact, and goes before a log that shows no failure, or a hang that was only suspected.
        state = RunState() if problems else RunState.of(run.events())
        if verdict.cause in ("none", "unknown") or verdict == state.notice:
            verdict = status_of(description, run.on, state).verdict or verdict
    if problems and not description.failure_reason:
        raise OrchestratorError(problems[0])
    if description.state == "completed" and verdict.cause == "unknown":
        return Verdict("none", "The job completed.")
    return replace(verdict, evidence=[*verdict.evidence, *problems])


def _names_a_run(source: str) -> bool:
    """A run on this machine goes before a folder of the same name, which ./NAME selects."""
    from orchestrator.backends.machine.folder import RunFolder

    if source.startswith("arn:"):
        return True
    if source == STDIN or not source.replace("-", "").isalnum():
        return False
    return not Path(source).exists() or RunFolder.find(source) is not None


def _files_of(source: str) -> list[str]:
    path = Path(source)
    if source != STDIN and not (source and path.exists()):
        raise UsageError(f"there is no file or folder {source}; name one run, or files and folders of logs")
    if source == STDIN or not path.is_dir():
        return [source]
    if files := logs_in(path):
        return list(map(str, files))
    raise UsageError(f"{source} holds no logs; `orchestrator logs RUN --save DIR` writes a run's")


def _read(name: str) -> Iterator[str]:
    if name == STDIN:
        yield from read_text(sys.stdin.buffer)
    else:
        with open(name, "rb") as file:
            yield from read_text(file)


def _run_lines(run: Run, problems: list[str]) -> Iterator[str]:
    try:
        yield from (f"{line.node} | {line.text}" for line in run.logs(events=True))
    except OrchestratorError as error:
        problems.append(f"The log could not be read: {error}")


def _platform_lines(description: Description) -> Iterable[str]:
    """In the words of the SageMaker SDK, which are the ones that diagnosis knows."""
    lines = [f"{phase.name} - {phase.message}" for phase in description.phases]
    if description.failure_reason:
        lines += description.failure_reason.split("\n")
    return lines + {"failed": ["Training job failed"], "completed": ["Training job completed"]}.get(
        description.state, []
    )
