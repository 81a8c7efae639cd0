"""Fits a job to the trainer that a script uses: Transformers, Lightning or Ultralytics, or else its own loop."""

import ast
import re

from orchestrator.job.starter.draft import CHECKPOINTS, CHECKPOINTS_IN_PYTHON, MODEL_IN_PYTHON, Draft
from orchestrator.job.starter.metrics import NUMBER
from orchestrator.job.starter.options import Option
from orchestrator.job.starter.paths import ScriptPath
from orchestrator.job.starter.program import argument, constant, last_name
from orchestrator.job.starter.saving import find_saves, fit_checkpoints, fit_model

_LIGHTNING = ("lightning", "pytorch_lightning")


def fit_trainer(draft: Draft) -> None:
    program = draft.program
    from_transformers = [name for name in program.imports if name.startswith(("transformers.", "trl."))]
    if program.calls("YOLO", "RTDETR", of=["ultralytics"]) and program.calls("train"):
        _fit_ultralytics(draft)
    elif clis := program.calls("LightningCLI", of=_LIGHTNING):
        _fit_lightning_cli(draft, clis[0])
    elif program.uses(*_LIGHTNING) and program.calls("fit"):
        _fit_lightning(draft)
    elif any(name.endswith("Trainer") for name in from_transformers) or program.calls("Trainer", of=["transformers"]):
        _fit_transformers(draft)
    else:
        _fit_own_loop(draft)


def _fit_own_loop(draft: Draft) -> None:
    program = draft.program
    if fabrics := program.calls("Fabric", of=_LIGHTNING):
        draft.found.append("Lightning Fabric")
        _fit_lightning_size(draft, fabrics[0])
    elif program.calls("Accelerator", of=["accelerate"]):
        draft.found.append("Accelerate")
        _rehearse_on_cpus(draft)
    elif program.calls("fully_shard", "FullyShardedDataParallel", "FSDP"):
        draft.found.append("FSDP")
    elif program.calls("init_process_group", "init_device_mesh", "init_distributed") or program.uses("deepspeed"):
        draft.found.append("DeepSpeed" if program.uses("deepspeed") else "plain DDP")
    elif program.uses("torch") and not draft.has_launcher:
        draft.nodes = draft.procs_per_node = 1
        draft.remarks.append(
            "The script seems to make no process group, so the job has one node with one rank. For more, call "
            "torch.distributed.init_process_group() and wrap the model in DistributedDataParallel."
        )
    fit_checkpoints(draft)


def _fit_transformers(draft: Draft) -> None:
    program = draft.program
    draft.found.append("Transformers")
    draft.metrics |= {name: f"'{name}': '?{NUMBER}" for name in ("loss", "eval_loss")}
    _rehearse_on_cpus(draft)
    settings = [
        call
        for call in program.all(ast.Call)
        if re.search("TrainingArguments|^[A-Z]{3,4}Config$", last_name(call.func))
    ]
    settings = [
        call for call in settings if argument(call, 0, "output_dir") or last_name(call.func).endswith("Arguments")
    ]
    resume_option = None
    if program.calls("HfArgumentParser", "TrlParser") and not settings:
        folders = [ScriptPath(Option("output_dir", "--output_dir"), None, "")]
        draft.hyperparameters |= {"save_steps": "500", "save_total_limit": "2", "logging_steps": "10"}
        draft.hyperparameters |= {"do_train": "true"} if program.mentions("do_train") else {}
        # A share of all steps, so that even a short rehearsal has checkpoints.
        draft.local["hyperparameters"] = {"use_cpu": "true", "ddp_backend": "gloo", "save_steps": "0.1"}
        if any(node.attr == "resume_from_checkpoint" for node in program.all(ast.Attribute)):
            resume_option = Option("resume_from_checkpoint", "--resume_from_checkpoint")
    else:
        folders = draft.finder.paths(argument(settings[0], 0, "output_dir")) if settings else []
    if not (where := folders and draft.aim(folders[0], CHECKPOINTS, is_file=False)) or where[0] != CHECKPOINTS:
        draft.ask_for(next(iter(settings), None), "give the TrainingArguments", f"output_dir={CHECKPOINTS_IN_PYTHON}")
        where = None
    inner = f"{where[1]}/" if where and where[1] else ""
    calls = [call for call in program.calls("train") if "trainer" in program.full_name(call.func).lower()]
    given = argument(calls[0], 0, "resume_from_checkpoint") if calls else None
    if given and (option := draft.finder.option_in(given) or resume_option) and option not in draft.arguments:
        draft.resume, draft.resumes = (f"{inner}checkpoint-*", option.words("${checkpoint}")), bool(where)
    elif given and not isinstance(given, ast.Constant):
        draft.resumes = bool(where)
    else:
        draft.ask_for(
            next(iter(calls), None),
            "let the Trainer go on from its last checkpoint, if there is one:",
            "from transformers.trainer_utils import get_last_checkpoint",
            "trainer.train(resume_from_checkpoint=get_last_checkpoint(trainer.args.output_dir))",
        )
    if any(not (call.args or call.keywords) for call in program.calls("save_model")):
        draft.artifacts.append(f"{CHECKPOINTS}/{inner}*.*")
    elif not fit_model(draft, [save for save in find_saves(draft) if not save.in_loop]):
        draft.ask_for(
            next(iter(calls), None),
            "nothing saves the model. After this, add",
            f"trainer.save_model({MODEL_IN_PYTHON})",
        )
    if program.mentions("load_best_model_at_end"):
        draft.remarks.append(
            "With load_best_model_at_end, only the first node has the best checkpoint; also set save_on_each_node."
        )


def _rehearse_on_cpus(draft: Draft) -> None:
    """Without this, Accelerate makes no process group on CPUs, and each rank trains alone."""
    draft.local.setdefault("env", {})["ACCELERATE_USE_CPU"] = "true"


def _fit_lightning(draft: Draft) -> None:
    program, finder = draft.program, draft.finder
    draft.found.append("Lightning")
    trainer = next(iter(program.calls("Trainer", of=_LIGHTNING)), None)
    _fit_lightning_size(draft, trainer)
    savers = program.calls("ModelCheckpoint")
    loggers = program.calls("TensorBoardLogger", "CSVLogger")
    given = [*(argument(call, 0, "dirpath") for call in savers), *(argument(call, 0, "save_dir") for call in loggers)]
    configured = {key.rpartition(".")[2]: option for key, option in draft.options.items() if "." in key}  # Hydra's
    folders = [path for node in given for path in finder.paths(node)]
    folders += [ScriptPath(configured["dirpath"], None, "")] if "dirpath" in configured else []
    folders += _trainer_setting(draft, trainer, "default_root_dir")
    where = draft.aim(next(iter(folders), ScriptPath(None, None, "lightning_logs")), CHECKPOINTS, is_file=False)
    if not where or where[0] != CHECKPOINTS:
        where = None
        draft.ask_for(
            next(iter(savers), trainer),
            "save checkpoints where they are kept:",
            f"ModelCheckpoint({CHECKPOINTS_IN_PYTHON}, save_last=True)",
        )
    has_last = any(constant(argument(call, None, "save_last")) is True for call in savers)
    has_last |= "save_last" in configured and str(configured["save_last"].default).lower() == "true"
    pattern = "**/last*.ckpt" if has_last else "**/*.ckpt"
    fit = program.calls("fit")[0]
    given_path = argument(fit, None, "ckpt_path")
    if option := finder.option_in(given_path):
        draft.resume, draft.resumes = (pattern, option.words("${checkpoint}")), bool(where)
    elif constant(given_path) == "last" and not (has_last and any(argument(call, 0, "dirpath") for call in savers)):
        what = '"last" is found only with this among the Trainer\'s callbacks:'
        draft.ask_for(fit, what, f"ModelCheckpoint({CHECKPOINTS_IN_PYTHON}, save_last=True)")
    elif given_path and constant(given_path) in (None, "last"):
        draft.resumes = bool(where)
    else:
        _ask_lightning_to_resume(draft, fit, pattern)
    if not fit_model(draft, [save for save in find_saves(draft) if not save.in_loop]) and where:
        draft.artifacts.append(f"{CHECKPOINTS}/{pattern}")
    _check_best(draft)
    _lightning_metrics(draft)


def _ask_lightning_to_resume(draft: Draft, fit: ast.Call, pattern: str) -> None:
    draft.ask_for(
        fit,
        "let the Trainer go on from its newest checkpoint:",
        "import glob, os",
        f'saved = glob.glob({CHECKPOINTS_IN_PYTHON} + "/{pattern}", recursive=True)',
        "trainer.fit(..., ckpt_path=max(saved, key=os.path.getmtime, default=None))",
    )


def _check_best(draft: Draft) -> None:
    for call in draft.program.calls("validate", "test", "predict"):
        if constant(argument(call, None, "ckpt_path")) == "best":
            what = 'only the first node has the "best" checkpoint, so this fails on the others, after all the training.'
            draft.ask_for(call, f"{what} Drop ckpt_path, or move this line to a script under `finalize`.")


def _fit_lightning_size(draft: Draft, trainer: ast.Call | None) -> None:
    """Tell Lightning the job's nodes and ranks, which it refuses to work out."""
    nodes = _trainer_setting(draft, trainer, "num_nodes")
    if nodes and nodes[0].option:
        draft.give(nodes[0].option, "${nodes}")
    elif trainer and isinstance(count := constant(argument(trainer, None, "num_nodes")), int):
        draft.nodes = count
    elif not (trainer and argument(trainer, None, "num_nodes")):
        draft.nodes = 1
        line = 'num_nodes=int(os.environ["SM_HOST_COUNT"])'
        place = f" at {draft.program.place(trainer)}" if trainer else ""
        draft.remarks.append(
            f"Lightning{place} is given no num_nodes, so the job has one node. For more, pass\n    {line}"
        )
    devices = _trainer_setting(draft, trainer, "devices")
    if devices and devices[0].option:
        draft.give(devices[0].option, "${procs_per_node}")
    elif trainer and isinstance(count := constant(argument(trainer, None, "devices")), int) and count > 0:
        draft.procs_per_node = count


def _trainer_setting(draft: Draft, trainer: ast.Call | None, name: str) -> list[ScriptPath]:
    """Return where an argument of the Trainer comes from. With `**` or Hydra's `instantiate`, its name tells."""
    if trainer and all(keyword.arg for keyword in trainer.keywords):
        return draft.finder.paths(argument(trainer, None, name))
    found = draft.finder.paths(argument(trainer, None, name)) if trainer else []
    options = [option for key, option in draft.options.items() if key in (name, f"trainer.{name}")]
    return found or [ScriptPath(option, None, "") for option in options]


def _fit_lightning_cli(draft: Draft, cli: ast.Call) -> None:
    draft.found.append("Lightning's CLI")
    values = {"num_nodes": "${nodes}", "devices": "${procs_per_node}", "default_root_dir": CHECKPOINTS}
    draft.arguments |= {Option(name, f"--trainer.{name}"): value for name, value in values.items()}
    if constant(argument(cli, None, "run")) is False:  # it then has neither subcommands nor --ckpt_path
        fit = next(iter(draft.program.calls("fit")), cli)
        if given := argument(fit, None, "ckpt_path"):
            draft.resumes = not isinstance(given, ast.Constant)
        if not draft.resumes:
            _ask_lightning_to_resume(draft, fit, "**/*.ckpt")
    else:
        draft.command.append("fit")
        draft.resume, draft.resumes = ("**/*.ckpt", ["--ckpt_path", "${checkpoint}"]), True
    _check_best(draft)
    draft.artifacts.append(f"{CHECKPOINTS}/**/*.ckpt")
    _lightning_metrics(draft)


def _lightning_metrics(draft: Draft) -> None:
    logged = [call for call in draft.program.calls("log") if constant(argument(call, 2, "prog_bar"))]
    names = [name for call in logged if isinstance(name := constant(argument(call, 0, "name")), str)]
    draft.metrics |= {name: rf"\b{re.escape(name)}(?:_step)?[=:] ?{NUMBER}" for name in names}
    if names and not draft.program.mentions("TQDMProgressBar"):
        draft.remarks.append(
            "Where rich is installed, Lightning's progress bar prints only at the end. For `metrics` while it runs, "
            "add TQDMProgressBar() to the Trainer's callbacks."
        )


def _fit_ultralytics(draft: Draft) -> None:
    draft.found.append("Ultralytics")
    train = draft.program.calls("train")[0]
    draft.nodes, draft.has_launcher = 1, True  # it starts its own ranks, and takes one node's GPUs for the world
    draft.remarks.append("Ultralytics trains on one node. The recipe jobs/yolo.yaml has a trainer for several.")
    draft.env["YOLO_AUTOINSTALL"] = "false"
    row = r"\ball +\d+ +\d+ +\S+ +\S+ +"
    draft.metrics |= {"mAP50": row + NUMBER, "mAP50-95": rf"{row}\S+ +{NUMBER}"}
    if option := draft.finder.option_in(argument(train, None, "device")):
        draft.give(option, "${local_devices}")
    folders = [path for path in draft.finder.paths(argument(train, None, "project")) if path.option or path.variable]
    is_kept = bool(folders and draft.aim(folders[0], CHECKPOINTS, is_file=False))
    draft.artifacts.append(f"{CHECKPOINTS}/" * is_kept + "**/weights/best.pt")
    resume = argument(train, None, "resume")
    option = next((option for key, option in draft.options.items() if "resume" in key and not option.is_switch), None)
    if is_kept and option and (resume or len(draft.program.calls("train")) > 1):
        draft.resume, draft.resumes = ("**/weights/last.pt", option.words("${checkpoint}")), True
        return
    if is_kept and resume and not option and not isinstance(resume, ast.Constant):
        draft.resumes = True
        return
    draft.ask_for(
        train,
        "train in the folder that is kept, and go on from its last.pt.",
        f"folder = {CHECKPOINTS_IN_PYTHON}",
        'last = f"{folder}/run/weights/last.pt"',
        "model = YOLO(last) if os.path.exists(last) else model",
        'model.train(..., project=folder, name="run", exist_ok=True, resume=os.path.exists(last))',
    )
