"""Runs yolov5's train.py, unless it is to resume a run that has had all its epochs: unless_finished.py SCRIPT ARGS...

yolov5 fails on such a checkpoint. It is the newest one after a fault in the closing validation, and then only the
export is left to do.
"""

import os
import runpy
import sys

import torch
import torch.distributed as dist


def is_finished(checkpoint: str) -> bool:
    state = torch.load(checkpoint, map_location="cpu", weights_only=False)
    return state["epoch"] in (-1, state["opt"]["epochs"] - 1)  # -1 once the optimizer has been stripped


def main() -> None:
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))  # the checkpoint holds yolov5's own classes
    if "--resume" in sys.argv and is_finished(sys.argv[sys.argv.index("--resume") + 1]):
        print("all epochs are done, so only the export is left")
        dist.init_process_group("gloo")  # ranks that never meet would be reported as each training alone
        dist.barrier()
        dist.destroy_process_group()
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
