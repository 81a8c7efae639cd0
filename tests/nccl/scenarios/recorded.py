"""Runs a scenario, and saves each rank's Flight Recorder some seconds after it joined: `recorded.py absent.py item`."""

import json
import os
import pickle
import runpy
import sys
import threading
import time

import common

sys.path.append(os.environ["REPOSITORY"])
from orchestrator.node.scripts.probe.stacks import describe_thread

common.torch._inductor = None  # or the dump would import it


def portable(path):
    return (
        "/site-packages/" + path.rpartition("/site-packages/")[2]
        if "/site-packages/" in path
        else os.path.basename(path)
    )


def record(main_thread):
    while not common.dist.is_initialized():
        time.sleep(0.1)
    time.sleep(9)
    dump = pickle.loads(common.torch._C._distributed_c10d._dump_nccl_trace())
    for entry in dump["entries"] if isinstance(dump, dict) else dump:
        frames = [] if entry["retired"] else entry.get("frames", [])[:4]
        entry["frames"] = [{**frame, "filename": portable(frame["filename"])} for frame in frames]
        for field in [field for field in entry if field.startswith(("time", "thread", "output"))]:
            del entry[field]
    world = common.dist.distributed_c10d._world
    groups = {name: list(world.pg_group_ranks[group]) for group, name in world.pg_names.items()}
    numbers = {name: group._get_sequence_number_for_group() for group, name in world.pg_names.items()}
    thread = describe_thread(main_thread)
    thread["stack"] = [[portable(file), *rest] for file, *rest in thread["stack"][:4] if "runpy" not in file]
    facts = {"rank": common.rank, "groups": groups, "numbers": numbers, "thread": thread, "dump": dump}
    with open(f"{os.environ['RECORDS']}/{common.rank}.json", "w") as file:
        json.dump(facts, file)
    time.sleep(4)  # for the others, who must not see this rank leave first
    os._exit(0)


threading.Thread(target=record, args=(threading.get_ident(),), daemon=True).start()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
time.sleep(3600)
