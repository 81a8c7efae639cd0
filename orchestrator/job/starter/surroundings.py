"""Fits a job to what a script expects around it: SageMaker's toolkit, its data, its trackers and its packages."""

import ast
import os
import re
import sys

from orchestrator.contract.names import name_some
from orchestrator.job.request.bundle import is_excluded
from orchestrator.job.starter.draft import Draft
from orchestrator.job.starter.program import argument, constant, last_name

_DATA_OPTION = re.compile(
    r"(^|[_.])(data|dataset(?!$)|train|val|valid|test)([_.](dir|path|root|folder|file))?$|^data_?(dir|root)$"
)
_SAMPLE_FOLDERS = ("sample", "samples", "data")
_IN_EVERY_IMAGE = ("torch", "torchvision", "torchaudio", "numpy", "boto3", "yaml", "tqdm")


def fit_toolkit(draft: Draft) -> None:
    """Give an input for each channel that the script reads."""
    texts = list(draft.program.texts())
    matches = (re.match(r"SM_CHANNEL_(\w+)$|/opt/ml/input/data/([\w-]+)", text) for text in texts)
    for name in dict.fromkeys(match[2] or match[1].lower() for match in matches if match):
        _add_input(draft, name, [name, f"data/{name}", *_SAMPLE_FOLDERS])
    for node in draft.program.all(ast.Subscript):
        if last_name(node.value) == "channel_input_dirs" and isinstance(channel := constant(node.slice), str):
            _add_input(draft, channel, [channel, f"data/{channel}", *_SAMPLE_FOLDERS])
    if draft.inputs or {"SM_HOSTS", "SM_HPS", "SM_CURRENT_HOST"}.intersection(texts):
        draft.found.append("SageMaker's toolkit")
    if "SM_CURRENT_HOST" in texts and "LOCAL_RANK" not in texts and draft.program.calls("init_process_group"):
        draft.procs_per_node = 1  # it takes its host's number for its rank


def fit_options(draft: Draft) -> None:
    """Give an input for each data folder that would not reach the node, and name other options that need a value."""
    for option in draft.options.values():
        if option in draft.arguments or option in draft.fixed or option.is_switch or option.variable:
            continue
        default = os.path.normpath(option.default) if isinstance(option.default, str) and option.default else None
        is_here = default and os.path.exists(draft.source / default)
        is_unsent = default and (
            os.path.isabs(default) or (is_here and (default.startswith("..") or is_excluded(draft.source, default)))
        )
        if _DATA_OPTION.search(option.key) and (option.is_required or is_unsent):
            name = re.sub(r"_?(dir|path|root|folder|file)$", "", option.key.replace(".", "_"))
            _add_input(
                draft,
                name,
                [default] if default and is_here else [name, *_SAMPLE_FOLDERS],
                is_all=bool(is_unsent and is_here),
            )
            file = f"/{os.path.basename(default)}" if default and os.path.isfile(draft.source / default) else ""
            draft.give(option, f"${{inputs.{name}}}{file}")
        elif option.is_required and option.name not in draft.hyperparameters:
            where = f"`{option.name}: VALUE` under hyperparameters" if option.flag else "its value to train"
            draft.job_edits.append(f"The script requires {option.name or option.key}; add {where}.")


def fit_process_group(draft: Draft) -> None:
    """Let a script that takes its rendezvous as an option use torchrun's."""
    for call in draft.program.calls("init_process_group")[:1]:
        if (option := draft.finder.option_in(argument(call, 1, "init_method"))) and option.default != "env://":
            draft.give(option, "env://")
        if (option := draft.finder.option_in(argument(call, 0, "backend"))) and option.default is None:
            draft.hyperparameters[option.name] = "nccl"
            draft.local.setdefault("hyperparameters", {})[option.name] = "gloo"


def fit_trackers(draft: Draft) -> None:
    """Keep the trackers' files, and keep one run of theirs through restarts."""
    program = draft.program
    if program.uses("wandb") or program.calls("WandbLogger"):
        draft.env |= {"WANDB_RUN_ID": "${run}", "WANDB_RESUME": "allow", "WANDB_DIR": "${output_dir}"}
        draft.local.setdefault("env", {})["WANDB_MODE"] = "offline"
        draft.job_edits.append('For W&B on SageMaker, add its key: secrets: {WANDB_API_KEY: "secretsmanager:NAME"}')
    if program.uses("mlflow"):
        draft.job_edits.append(
            "For MLflow, set MLFLOW_TRACKING_URI in env, and MLFLOW_RUN_ID to keep one run through restarts."
        )
    for call in program.calls("SummaryWriter")[:1]:
        draft.tensorboard = True
        path = next(iter(draft.finder.paths(argument(call, 0, "log_dir", "logdir"))), None)
        if path and path.option and path.option not in draft.arguments and re.search("log|tb|board", path.option.key):
            draft.give(path.option, "${tensorboard_dir}")
        elif path and draft.folder_of(path):
            draft.tensorboard = False
        elif path and path.variable:
            draft.env[path.variable] = "${tensorboard_dir}"
        else:
            draft.env["TENSORBOARD_DIR"] = "${tensorboard_dir}"
            draft.ask_for(
                call, "TensorBoard's files are lost here. Write", 'SummaryWriter(os.environ["TENSORBOARD_DIR"])'
            )


def remark_on_needs(draft: Draft) -> None:
    """Say what the script needs that the image or this machine may lack."""
    program = draft.program
    packages = {name.partition(".")[0] for name in program.imports} - sys.stdlib_module_names - {*_IN_EVERY_IMAGE}
    if packages and not draft.requirements:
        draft.job_edits.append(
            f"AWS's image may lack {name_some(packages, 8)}. For SageMaker, list what the script needs in a "
            "requirements.txt, and name that under `requirements`."
        )
    for call in program.calls("init_process_group")[:1]:
        if constant(argument(call, 0, "backend")) == "nccl":
            draft.remarks.append(
                f"{program.place(call)} asks for NCCL, so a rehearsal needs a GPU for each rank. For CPUs, choose "
                '"gloo" and the CPU when torch.cuda.is_available() is false.'
            )
    for call in program.calls("spawn", of=["torch"])[:1]:
        if not any(isinstance(outer, ast.If) for outer in list(program.enclosing(call))[:-2]):
            draft.ask_for(
                call,
                "orchestrator starts the ranks. Call the function itself, with the environment's RANK and LOCAL_RANK.",
            )


def _add_input(draft: Draft, name: str, candidates: list[str], *, is_all: bool = False) -> None:
    """Add an input. A folder that the script itself names is all of the data, and any other may be only a sample."""
    folder = next((draft.source / one for one in candidates if os.path.exists(draft.source / one)), None)
    if folder and is_all:
        draft.inputs[name] = folder
        return
    draft.inputs[name] = f"s3://your-bucket/{name}/"
    draft.local.setdefault("inputs", {})[name] = folder or draft.source / "sample"
    sample = "" if folder else ", and a folder with a sample of it under local"
    draft.job_edits.append(f"Give the data's S3 prefix or folder as inputs.{name}{sample}.")
