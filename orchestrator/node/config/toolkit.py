"""Support for jobs that were written for AWS's training toolkit, which names the script in `sagemaker_program`."""

import os
from collections.abc import Mapping
from pathlib import Path

from orchestrator.contract.commands import escape
from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.node.config.hyperparameters import Hyperparameter, for_the_script
from orchestrator.node.failure import failure

_DISTRIBUTIONS = ("torch_distributed", "pytorch_ddp", "distributed_dataparallel", "mpi")


def _setting(parameters: Mapping[str, Hyperparameter], name: str) -> str:
    """Return a toolkit setting from the hyperparameters, or else from the image's variables."""
    return parameters[name].text if name in parameters else os.environ.get(name.upper(), "")


def toolkit_plan(layout: Layout, parameters: Mapping[str, Hyperparameter]) -> Plan:
    """Return a plan that runs `sagemaker_program` with the arguments that the toolkit would give it."""
    program = _setting(parameters, "sagemaker_program")
    if not program:
        what = f"there is nothing to run: no plan at {layout.staged_plan}, and no sagemaker_program hyperparameter"
        advice = "Submit with `orchestrator submit`, or pass the script in ContainerArguments: -- train.py ARGS..."
        raise failure("bad-config", None, what, advice)
    words = [program] if program.endswith(".py") else ["bash", program] if program.endswith(".sh") else [f"./{program}"]
    for name, parameter in sorted(for_the_script(parameters, Plan([])).items()):
        words += [f"-{name}" if len(name) == 1 else f"--{name}", _as_the_toolkit_writes(parameter)]
    return Plan([escape(word) for word in words], procs_per_node=_procs_per_node(parameters, program))


def toolkit_source(layout: Layout, parameters: Mapping[str, Hyperparameter]) -> str:
    """Return where the code is: an S3 address, an archive or a folder."""
    channel = layout.channels / "code"
    in_channel = (channel / _setting(parameters, "sagemaker_program")).exists()
    given = _setting(parameters, "sagemaker_submit_directory").removeprefix("file://")
    if given.startswith("s3://") and layout.code.is_dir() and any(layout.code.iterdir()):
        return str(layout.code)  # the toolkit, too, leaves code that is already there
    return given or str(channel if in_channel else layout.code)


def training_groups(parameters: Mapping[str, Hyperparameter]) -> list[str]:
    """Return the instance groups that train together, or an empty list for all."""
    groups = parameters.get("sagemaker_distribution_instance_groups")
    return groups.value if groups and isinstance(groups.value, list) else []


def toolkit_requirements(folder: Path) -> str | None:
    return "requirements.txt" if (folder / "requirements.txt").is_file() else None


def _procs_per_node(parameters: Mapping[str, Hyperparameter], program: str) -> int | None:
    """Return the number of processes per node, or None for one per GPU.

    Without a distribution, the toolkit starts the program once per node, and it may start processes of its own.
    """
    if (procs := _setting(parameters, "sagemaker_mpi_num_of_processes_per_host")).isdecimal():
        return int(procs)
    switches = {_setting(parameters, f"sagemaker_{name}_enabled").lower() for name in _DISTRIBUTIONS}
    from_an_estimator = "sagemaker_submit_directory" in parameters
    once = "true" not in switches and (from_an_estimator or "false" in switches or program.endswith(".sh"))
    return 1 if once else None


def _as_the_toolkit_writes(parameter: Hyperparameter) -> str:
    value = parameter.value
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in sorted(value.items()))
    return "" if value is None else str(value) if isinstance(value, bool | list) else parameter.text
