"""Real local jobs that save in a seeded style, and are killed, stopped or interrupted in the middle of a save."""

import json
import random
import shutil
import time
from pathlib import Path

from orchestrator import load_job, submit
from orchestrator.backends.machine.folder import RunFolder
from tests.node.scripts.styles import Style
from tests.support.command import write_job
from tests.support.nodes import SCRIPTS

TORCHLESS = {"PYTHONPATH": str(Path(__file__).with_name("torchless"))}


def interrupt(seed, folder):
    """Run the seed's job. Returns a summary of its faults, a list of what went wrong, and its log."""
    style, chance = Style.from_seed(seed), random.Random(seed)
    sync, steps = chance.choice(["agent", "sagemaker"]), (5, 8)
    kinds = chance.choices(["kill", "stop", "spot"], k=2)
    faults = [
        f"{k}:{n}:{chance.randrange(style.world)}:{chance.randrange(99)}" for k, n in zip(kinds, steps, strict=True)
    ]
    (cues := folder / "cues").mkdir(parents=True)
    keys = {
        "nodes": style.world,
        "train": f"train.py {seed}",
        "checkpoints": {"sync": sync},
        "spot": "spot" in kinds,
        "restarts": int("kill" in kinds) * 2,
    }
    keys["env"] = {"CUES": str(cues), "FAULTS": ",".join(faults), **({} if style.collectives else TORCHLESS)}
    if style.pattern:
        keys["resume"] = {"from": style.pattern, "args": "${checkpoint}"}
    job = write_job(folder, (SCRIPTS / "saver.py").read_text(), **keys)
    shutil.copy(SCRIPTS / "styles.py", folder / "source")

    runs, waiting = [submit(load_job(job), on="local")], [fault for fault in faults if not fault.startswith("kill")]
    while (state := runs[-1].describe().state) not in ("completed", "failed"):
        if state == "stopped":
            runs.append(runs[-1].resume())
        elif waiting and (cues / f"fault-{waiting[0]}").exists():
            is_stop = waiting.pop(0).startswith("stop")
            runs[-1].stop() if is_stop else RunFolder.named(runs[-1].name).order("interrupt")
        time.sleep(0.1)

    log = [f"{line.node} {line.text}" for run in runs for line in run.logs()]
    results = [json.loads(line.partition("RESULT ")[2]) for line in log if "RESULT " in line]
    starts = [[result["first"] for result in results if result["rank"] == rank] for rank in range(style.world)]
    misses = [f"it {state}"] * (state != "completed") + ["a load failed"] * any("in load" in line for line in log)
    if len(starts[0]) != 3 or any(rank_starts != starts[0] for rank_starts in starts):
        misses.append(f"the ranks started at {starts}")
    for kind, step, start in zip(kinds, steps, starts[0][1:], strict=False):
        # A save that lacks its usual note takes a second one to be committed, and an upload may be on its way.
        if not step - 1 - 2 * style.late_note - 2 * (kind == "spot") <= start <= step or not start:
            misses.append(f"after a {kind} in step {step}, it went on from {start}")
    return f"{style.layout}, {sync}, {faults}, from {starts[0]}", misses, "\n".join([str(style), *log])
