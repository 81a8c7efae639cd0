"""Multi-node PyTorch on Amazon SageMaker, from one job file.

Start at runs/api.py for the Python API, or at cli/main.py for the command. Each name here is imported when it is first
used, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.contract.errors import NoSuchRunError, OrchestratorError, UsageError
    from orchestrator.doctor.running import doctor_job
    from orchestrator.job.loading import load_job
    from orchestrator.runs.api import attach, attach_sweep, compare, diagnose, list_runs, rm, submit, sweep
    from orchestrator.runs.experiments.sweep import Sweep
    from orchestrator.runs.run import Run

__all__ = [
    "NoSuchRunError",
    "OrchestratorError",
    "Run",
    "Sweep",
    "UsageError",
    "attach",
    "attach_sweep",
    "compare",
    "diagnose",
    "doctor_job",
    "list_runs",
    "load_job",
    "rm",
    "submit",
    "sweep",
]

_MODULES = {
    "load_job": "job.loading",
    "submit": "runs.api",
    "attach": "runs.api",
    "list_runs": "runs.api",
    "diagnose": "runs.api",
    "sweep": "runs.api",
    "attach_sweep": "runs.api",
    "compare": "runs.api",
    "rm": "runs.api",
    "Sweep": "runs.experiments.sweep",
    "doctor_job": "doctor.running",
    "Run": "runs.run",
    "OrchestratorError": "contract.errors",
    "UsageError": "contract.errors",
    "NoSuchRunError": "contract.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
