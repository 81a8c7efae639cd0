"""Recognises ranks that the script's own launcher started, such as a torchrun in a shell script, and joins them up."""

import json
import os
import re
from typing import Any

from . import AGENT_FOLDER


def is_launched() -> bool:
    """Whether a launcher other than our torchrun started this process.

    torchrun, and all that is built on it, gives each rank an error file. DeepSpeed has variables of its own.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    by_torchrun = re.search(r"/attempt_[0-9]+/[0-9]+/error\.json$", error_file)
    return _by_deepspeed() or bool(by_torchrun and not error_file.startswith(settings()["log_folder"]))


def place() -> dict[str, int]:
    """Return this process's rank, world size and so on, by its environment."""
    names = {"rank": "RANK", "local_rank": "LOCAL_RANK", "world_size": "WORLD_SIZE", "store_port": "MASTER_PORT"}
    local_size = _number("LOCAL_SIZE" if _by_deepspeed() else "LOCAL_WORLD_SIZE")
    return {**{field: _number(name) for field, name in names.items()}, "local_size": local_size}


def join_other_nodes() -> None:
    """Under `launcher: script`, make one world of the ranks of launchers that each know only their own node."""
    job, here = settings()["job"], place()
    if _by_deepspeed() and here["store_port"] != settings()["store_port"]:
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # inherited from our torchrun, whose store is elsewhere
    if not job or job["nodes"] == 1 or not is_launched() or here["world_size"] != here["local_size"]:
        return
    # A script may launch several times, and the store of one launch may still be up when the next begins.
    launch = str(os.getppid()) if _by_deepspeed() else os.environ["TORCHELASTIC_ERROR_FILE"].rsplit("/", 2)[0]
    with open(f"{AGENT_FOLDER}/launches", "a+") as launches:
        launches.write(json.dumps(launch) + "\n")
        launches.seek(0)
        number = list(dict.fromkeys(launches.read().splitlines())).index(json.dumps(launch))
    port = job["ports"][number % len(job["ports"])]
    rank, world_size = job["node_rank"] * here["local_size"] + here["local_rank"], job["nodes"] * here["local_size"]
    new = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_ADDR": job["master"], "MASTER_PORT": port}
    new |= {"ROLE_RANK": rank, "ROLE_WORLD_SIZE": world_size, "TORCHELASTIC_USE_AGENT_STORE": False}
    new |= dict.fromkeys(("GROUP_RANK", "CROSS_RANK"), job["node_rank"])
    new |= dict.fromkeys(("GROUP_WORLD_SIZE", "CROSS_SIZE"), job["nodes"])
    os.environ.update({name: str(value) for name, value in new.items() if name in os.environ})


def settings() -> Any:
    """Read what the agent has written for this attempt's probes."""
    with open(f"{AGENT_FOLDER}/settings.json", "rb") as file:
        return json.load(file)


def _by_deepspeed() -> bool:
    return "LOCAL_SIZE" in os.environ and "CROSS_RANK" in os.environ


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
