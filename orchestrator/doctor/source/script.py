"""The three steps of the doctor's job. They only record what they find, and the client judges it.

Each record goes to the log and to the node's output, as either may fail to reach the client.
"""

import glob
import hashlib
import importlib.util
import json
import multiprocessing
import os
import pickle
import platform
import secrets
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RECORD_PREFIX, RECORD_FILE = "record ", "records.jsonl"
NUMBERED_PREFIX, NUMBERED_LINES = "line ", 500
# The agent breaks a line at 16,000 characters, so no longer one reaches SageMaker.
ODD_LINES = {
    "a tab and non-ASCII text": "before\tafter é 語",
    "15,000 bytes": "long " + "x" * 14_995,
    "45,000 bytes": "wide " + "語" * 14_998,
}
METRIC = 42
VARIABLES = ("TRAINING_JOB_NAME", "AWS_REGION", "NCCL_DEBUG")
ARTIFACT = "artifact.bin"
# The agent takes a log for no part of a checkpoint, and so leaves these alone.
KEPT, REWRITTEN, DELETED, LINK = "kept.log", "rewritten.log", "deleted.log", "link.log"
IGNORED = "skipped.log.sagemaker-ignore"
FIRST_TEXT, SECOND_TEXT = "first", "again"  # of one size, so that only the time shows the change
SYNC_TIMEOUT = 60

_STEPS, _STEP_SECONDS = 15, 0.2  # long enough for a first checkpoint to be committed


def contents_of(name: str) -> bytes:
    """Return what a file of the model must hold."""
    return hashlib.shake_128(name.encode()).digest(100_000)


def prepare() -> None:
    config = _folder("SM_INPUT_CONFIG_DIR")
    resources = _read_config("resourceconfig.json") or {}
    _record(
        "contract",
        hosts=resources.get("hosts"),
        instance=resources.get("current_instance_type"),
        hyperparameters=_read_config("hyperparameters.json"),
        channels=sorted(_read_config("inputdataconfig.json") or ()),
        checkpoint_path=(_read_config("checkpointconfig.json") or {}).get("LocalPath"),
        variables={name: os.environ.get(name) for name in VARIABLES},
    )
    checkpoints = _folder("ORCHESTRATOR_CHECKPOINT_DIR")
    folders = {"checkpoints (a link)" if checkpoints.is_symlink() else "checkpoints": checkpoints}
    folders |= {"model": _folder("SM_MODEL_DIR"), "code": Path(), "/tmp": Path("/tmp"), "/dev/shm": Path("/dev/shm")}
    _record(
        "machine",
        python=platform.python_version(),
        kernel=platform.release().partition("-")[0],
        boto3=bool(importlib.util.find_spec("boto3")),
        interface=resources.get("network_interface_name"),
        hostname_is_host=socket.gethostname() == resources.get("current_host"),
        config_files=sorted(path.name for path in config.iterdir()),
        free_bytes={name: shutil.disk_usage(folder).free for name, folder in folders.items()},
        efa_devices=len(glob.glob("/dev/infiniband/uverbs*")),
    )
    for line in (*(f"{NUMBERED_PREFIX}{number}" for number in range(NUMBERED_LINES)), *ODD_LINES.values()):
        _print(line)
    _record("printed")


def train(checkpoint: str | None = None) -> None:
    import torch
    import torch.distributed as dist

    rank, local_rank, world = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    attempt, gpus = int(os.environ["ORCHESTRATOR_ATTEMPT"]), torch.cuda.device_count()
    on_gpu = torch.cuda.is_available()
    step, tokens = _load(Path(checkpoint)) if checkpoint else (0, {})
    _record("began", rank=rank, attempt=attempt, tokens=tokens, torch=str(torch.__version__), gpus=gpus * on_gpu)
    if on_gpu:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    def sum_of_ranks() -> float:
        tensor = torch.full((1 << 18,), rank + 1.0, device="cuda" if on_gpu else "cpu")
        dist.all_reduce(tensor)
        return float(tensor[-1].item())

    _record("reduced", rank=rank, world=world, total=sum_of_ranks(), backend=str(dist.get_backend()))
    # As a DataLoader does. Under EFA on an old kernel, that can abort the rank.
    worker = multiprocessing.get_context("fork").Process(target=int)
    worker.start()
    worker.join()

    _save(step + 1, rank, attempt)
    for _ in range(_STEPS):
        sum_of_ranks()
        if rank == 0:
            _print(f"metric={METRIC}")
        time.sleep(_STEP_SECONDS)
    # Once only, whether or not the next attempt is given its checkpoint.
    if rank == world - 1 and not (was_killed := _folder("SM_OUTPUT_DATA_DIR") / "killed").exists():
        was_killed.touch()
        _record("killed", rank=rank, attempt=attempt)
        os.kill(os.getpid(), signal.SIGKILL)
    sum_of_ranks()
    if local_rank == 0:
        name = f"{os.environ['SM_CURRENT_HOST']}.bin"
        (_folder("SM_MODEL_DIR") / name).write_bytes(contents_of(name))
    dist.destroy_process_group()


def finalize(sync: str = "sagemaker") -> None:
    Path(ARTIFACT).write_bytes(contents_of(ARTIFACT))
    if sync == "sagemaker":
        _try_the_sync(_folder("ORCHESTRATOR_CHECKPOINT_DIR"))


def _try_the_sync(folder: Path) -> None:
    def is_marked(name: str) -> bool:
        try:
            return (folder / f"{name}.sagemaker-uploaded").stat().st_mtime_ns >= (folder / name).stat().st_mtime_ns
        except FileNotFoundError:
            return False

    written = time.time()
    for name in (IGNORED, DELETED, REWRITTEN, KEPT):
        (folder / name).write_text(FIRST_TEXT)
    (folder / LINK).symlink_to(KEPT)
    marked_after = _wait_for(lambda: all(map(is_marked, (DELETED, REWRITTEN, KEPT))))
    time.sleep(1.1)  # some file systems, and S3, keep times to the second

    changed = time.time()
    (folder / DELETED).unlink()
    (folder / REWRITTEN).write_text(SECOND_TEXT)
    renewed_after = _wait_for(lambda: is_marked(REWRITTEN))
    time.sleep(1 + (marked_after or 0))  # a delete leaves no sign, so it gets as long again as an upload took
    _record(
        "synced",
        written=written,
        changed=changed,
        marked_after=marked_after,
        renewed_after=renewed_after,
        marker_stays=(folder / f"{DELETED}.sagemaker-uploaded").exists(),
    )


def _save(step: int, rank: int, attempt: int) -> None:
    """Save a token that no other rank can know, unless it gets this file."""
    folder, token = _folder("ORCHESTRATOR_CHECKPOINT_DIR") / f"step-{step}", secrets.token_hex(4)
    folder.mkdir(exist_ok=True)
    (folder / f"rank-{rank}.pkl").write_bytes(shard_of(token))
    _record("saved", rank=rank, attempt=attempt, step=step, token=token)


def shard_of(token: str) -> bytes:
    return pickle.dumps(token, protocol=4)


def _load(checkpoint: Path) -> tuple[int, dict[str, str]]:
    tokens = {path.stem.removeprefix("rank-"): pickle.loads(path.read_bytes()) for path in checkpoint.glob("*.pkl")}
    return int(checkpoint.name.removeprefix("step-")), tokens


def _wait_for(condition: Callable[[], bool]) -> float | None:
    """Return the seconds until the condition came true, or None if it never did."""
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > SYNC_TIMEOUT:
            return None
        time.sleep(0.1)
    return round(time.monotonic() - began, 1)


def _read_config(name: str) -> Any:
    try:
        return json.loads((_folder("SM_INPUT_CONFIG_DIR") / name).read_bytes())
    except (OSError, ValueError):
        return None


def _folder(variable: str) -> Path:
    return Path(os.environ[variable])


def _record(kind: str, **values: Any) -> None:
    line = json.dumps({"kind": kind, "node": os.environ["SM_CURRENT_HOST"], "time": time.time(), **values})
    with open(_folder("SM_OUTPUT_DATA_DIR") / RECORD_FILE, "a") as file:
        file.write(f"{line}\n")
    _print(RECORD_PREFIX + line)


def _print(line: str) -> None:
    """Print a line in one write, as NCCL's threads print too, and in UTF-8 whatever the image's locale."""
    sys.stdout.buffer.write(f"{line}\n".encode())
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    steps: dict[str, Callable[..., None]] = {"prepare": prepare, "train": train, "finalize": finalize}
    steps[sys.argv[1]](*sys.argv[2:])
