"""Finds what a verb's argument names, for the verbs that take a run or a sweep."""

from typing import TYPE_CHECKING

from orchestrator.contract.errors import NoSuchRunError
from orchestrator.runs.lookup import find_run
from orchestrator.runs.run import Run

if TYPE_CHECKING:
    from orchestrator.runs.experiments.sweep import Sweep


def run_or_sweep(name: str, region: str | None) -> "Run | Sweep":
    try:
        return Run.of(find_run(name, region))
    except NoSuchRunError as error:
        from orchestrator.runs.experiments.finding import find_sweep  # a plain run need not wait for this

        return find_sweep(name, region, error)
