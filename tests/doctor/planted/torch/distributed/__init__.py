import itertools
import os
import time
from pathlib import Path

import torch

__path__.append(os.path.join(torch.__path__[-1], "distributed"))  # for torchrun
_calls = itertools.count()


def all_reduce(tensor):
    meeting = Path(os.environ["MEETING_FOLDER"], f"{os.environ['ORCHESTRATOR_ATTEMPT']}-{next(_calls)}")
    (meeting / os.environ["RANK"]).mkdir(parents=True)
    while len(os.listdir(meeting)) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)


def get_backend():
    return "gloo"


def init_process_group(backend): ...


def destroy_process_group(): ...
