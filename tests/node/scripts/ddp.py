"""Deterministic DDP with faults on demand: `--fault ATTEMPT:RANK:STEP:KIND` calls the function KIND below."""

import argparse
import atexit
import ctypes
import hashlib
import json
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

CHECKPOINT = os.path.join(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "last.pt")


def exception():
    raise ValueError("planted")


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def sigsegv():
    ctypes.string_at(0)


def sleep():
    time.sleep(3600)


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # the second time


def hold_gil():
    ctypes.PyDLL(None).sleep(3600)


class StuckData(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        threading.Event().wait()


def stuck_loader():
    list(torch.utils.data.DataLoader(StuckData(), num_workers=1))


def mismatch():
    dist.broadcast(torch.zeros(4), src=(dist.get_rank() + 1) % dist.get_world_size())


def leave():
    sys.exit(0)


def abort_at_exit():
    atexit.register(os.abort)


def partial_save():
    time.sleep(1)  # as if it had trained since the last save
    with open(CHECKPOINT, "r+b") as file:
        file.truncate(os.path.getsize(CHECKPOINT) // 2)
    sigkill()


def inject(step):
    for fault in options.fault:
        if fault.startswith(f"{os.environ['ORCHESTRATOR_ATTEMPT']}:{os.environ['RANK']}:{step}:"):
            print(f"FAULT {time.time()}", flush=True)
            globals()[fault.rpartition(":")[2]]()


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--pace", type=float, default=0)
parser.add_argument("--work", type=int, default=0, help="matrix products per step")
parser.add_argument("--chatter", type=int, default=0, help="lines per step")
parser.add_argument("--save-every", type=int, default=0)
parser.add_argument("--resume", default=CHECKPOINT)
parser.add_argument("--fault", action="append", default=[])
options = parser.parse_args()

inject("start")
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
first = 0
if os.path.exists(options.resume):
    saved = torch.load(options.resume)
    model.load_state_dict(saved["model"])
    first = saved["step"]
# Not DistributedDataParallel or torch.optim, whose imports would double the cost of every test.
for step in range(first, options.steps):
    inject(step)
    data = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + rank))
    model.zero_grad()
    (model(data) - data.sum(1, keepdim=True)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.data -= 0.01 * parameter.grad / dist.get_world_size()
    if rank == 0 and options.save_every and (step + 1) % options.save_every == 0:
        torch.save({"model": model.state_dict(), "step": step + 1}, CHECKPOINT)
    for _ in range(options.work):
        torch.ones(256, 256) @ torch.ones(256, 256)
    for line in range(options.chatter):
        print(f"line {(step - first) * options.chatter + line} {'.' * 80}")
    print(f"step {step} at {time.time()}")
    time.sleep(options.pace)

if rank == 0:
    torch.save(model.state_dict(), os.path.join(os.environ["SM_MODEL_DIR"], "model.pt"))
weights = hashlib.sha256(str([parameter.tolist() for parameter in model.parameters()]).encode()).hexdigest()[:12]
facts = {"rank": rank, "world": dist.get_world_size(), "host": os.environ["SM_CURRENT_HOST"]}
print("RESULT", json.dumps({**facts, "weights": weights, "first": first}))
dist.destroy_process_group()
