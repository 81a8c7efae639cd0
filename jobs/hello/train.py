"""Fits a line with DistributedDataParallel. Nothing in it is particular to orchestrator or SageMaker."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--pause", type=float, default=0, help="seconds after each epoch")
    parser.add_argument("--model-dir", type=Path, required=True)
    parser.add_argument("--checkpoint-dir", type=Path, required=True)
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(rank)  # each rank has data of its own
    inputs = torch.randn(20, 32, 2, device=device)
    targets = inputs @ torch.tensor([[2.0], [-3.0]], device=device) + 1

    model = torch.nn.Linear(2, 1).to(device)
    first_epoch = 1
    if args.resume:
        checkpoint = torch.load(args.resume, map_location=device)
        model.load_state_dict(checkpoint["model"])
        first_epoch = checkpoint["epoch"] + 1
    parallel = DistributedDataParallel(model)

    for epoch in range(first_epoch, args.epochs + 1):
        for batch, wanted in zip(inputs, targets, strict=True):
            loss = torch.nn.functional.mse_loss(parallel(batch), wanted)
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= args.lr * parameter.grad
            model.zero_grad()
        if rank == 0:
            print(f"epoch {epoch} loss={loss.item():.3e}")
            partial = args.checkpoint_dir / "last.partial"  # renamed when complete, so last.pt is never partial
            torch.save({"model": model.state_dict(), "epoch": epoch}, partial)
            partial.replace(args.checkpoint_dir / "last.pt")
        time.sleep(args.pause)

    weights = [round(value, 4) for parameter in model.parameters() for value in parameter.flatten().tolist()]
    print(f"world_size={dist.get_world_size()} weights={weights}")
    if rank == 0:
        torch.save(model.cpu().state_dict(), args.model_dir / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
