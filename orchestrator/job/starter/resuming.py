"""The lines that a script with its own training loop lacks, if it loads no checkpoint."""

import ast
from typing import NamedTuple

from orchestrator.job.starter.draft import CHECKPOINTS_IN_PYTHON, Draft

DCP = "torch.distributed.checkpoint"


class _Lines(NamedTuple):
    """How one library loads and saves at the path `saved`. COUNTER stands for the loop's variable."""

    imports: list[str]
    load: list[str]
    save: list[str]


_WITH_TORCH = _Lines(
    [],
    [
        'state = torch.load(saved, map_location="cpu")',
        'model.load_state_dict(state["model"])',
        'optimizer.load_state_dict(state["optimizer"])',
        'start = state["next"]',
    ],
    [
        'if os.environ.get("RANK", "0") == "0":',
        '    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "next": COUNTER + 1}',
        "    torch.save(state, saved)",
    ],
)
_WITH_ACCELERATE = _Lines(
    [],
    ["accelerator.load_state(saved)", 'start = torch.load(f"{saved}/next.pt")'],
    ["accelerator.save_state(saved)", 'accelerator.save(COUNTER + 1, f"{saved}/next.pt")'],
)
_WITH_DCP = _Lines(
    [f"import {DCP} as dcp", f"from {DCP}.state_dict import get_state_dict, set_state_dict"],
    [
        'state = {"both": list(get_state_dict(model, optimizer)), "next": 0}',
        "dcp.load(state, checkpoint_id=saved)",
        'set_state_dict(model, optimizer, model_state_dict=state["both"][0], optim_state_dict=state["both"][1])',
        'start = state["next"]',
    ],
    ['dcp.save({"both": list(get_state_dict(model, optimizer)), "next": COUNTER + 1}, checkpoint_id=saved)'],
)


def ask_for_resuming(draft: Draft, save: ast.Call | None) -> None:
    """Name the lines to add before the training loop and within it. They need no key in the job file."""
    program = draft.program
    within = [*filter(None, [save]), *program.calls("backward", "step")]
    loop = next(filter(None, map(program.loop_around, within)), None)
    counter = loop.target.id if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name) else "epoch"
    counter = "epoch" if counter == "_" else counter
    lines = _WITH_ACCELERATE if "Accelerate" in draft.found else _WITH_DCP if "FSDP" in draft.found else _WITH_TORCH
    where = "this loop" if loop else "the training loop"
    draft.ask_for(
        loop,
        f"nothing loads a checkpoint. Before {where}, add these lines, and let `{counter}` count from `start`:",
        *["import os"] * (not program.uses("os")),
        *lines.imports,
        f'saved, start = os.path.join({CHECKPOINTS_IN_PYTHON}, "resume"), {_first_count(loop)}',
        "if os.path.exists(saved):",
        *(f"    {line}" for line in lines.load),
    )
    draft.ask_for(
        loop,
        f"at the end of {where}'s body, add these lines. If its rounds are short, run them only every few minutes.",
        *(line.replace("COUNTER", counter) for line in lines.save),
    )
    if program.mentions("lr_scheduler") and lines is not _WITH_ACCELERATE:
        draft.remarks.append(
            "Save and load the scheduler's state_dict() too, or a resumed run starts its schedule anew."
        )


def _first_count(loop: ast.For | ast.While | None) -> int:
    match loop:
        case ast.For(iter=ast.Call(ast.Name("range"), [ast.Constant(int(first)), _, *_])):
            return first
    return 0
