"""A small timed all-reduce, run in place of the script: `transport_check.py BACKEND`. This file stands alone.

It goes from ranks within a node, to each node with the leader, to all ranks. Each rank writes down the stage that it
is in, so that the agent can tell where a hang began.
"""

import json
import os
import sys
import time
from typing import Any

_ELEMENTS = 1 << 21
_ROUNDS = 3


def main() -> None:
    import torch
    import torch.distributed as dist

    rank, world, procs = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    def all_reduce(group: Any, size: int) -> None:
        tensor = torch.ones(_ELEMENTS, device="cuda" if on_gpu else "cpu")
        dist.all_reduce(tensor, group=group)
        if tensor[-1].item() != size:
            raise RuntimeError(f"the all-reduce of {size} ones gave {tensor[-1].item()}")

    _note(stage="start")
    dist.init_process_group(sys.argv[1])
    firsts = range(0, world, procs)
    stages = [("within", list(range(first, first + procs))) for first in firsts if procs > 1]
    stages += [("between", [0, first]) for first in firsts[1:]]
    groups = [dist.new_group(members) for _, members in stages]
    for (stage, members), group in zip(stages, groups, strict=True):
        if rank in members:
            _note(stage=stage, node_rank=members[-1] // procs)
            all_reduce(group, len(members))
    _note(stage="all")
    all_reduce(None, world)
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        all_reduce(None, world)
    _note(stage="done", gigabytes_per_second=4 * _ELEMENTS * _ROUNDS / (time.perf_counter() - began) / 1e9)
    dist.barrier()


def _note(**progress: Any) -> None:
    """Write this rank's stage to a file beside the script, for the agent to read."""
    path = f"{os.path.dirname(os.path.abspath(__file__))}/stage-{os.environ['LOCAL_RANK']}"
    with open(f"{path}.new", "w") as file:
        json.dump(progress, file)
    os.replace(f"{path}.new", path)


if __name__ == "__main__":
    main()
