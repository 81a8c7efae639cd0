"""Learns which arm of a spiral a point is on, with Accelerate."""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int, seed: int) -> TensorDataset:
    """Points on three arms of a spiral, each labelled with its arm."""
    generator = torch.Generator().manual_seed(seed)
    radius, arm = torch.rand(count, generator=generator), torch.arange(count) % 3
    angle = 4 * radius + arm * 2 * torch.pi / 3 + 0.15 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--checkpoint-dir", type=Path, required=True)
    parser.add_argument("--model-dir", type=Path, required=True)
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(spirals(4096, 0), 16))
    first_epoch = 1
    if args.resume:
        accelerator.load_state(args.resume)
        first_epoch = int(args.resume.name.removeprefix("epoch-")) + 1

    for epoch in range(first_epoch, args.epochs + 1):
        for points, arms in loader:
            loss = nn.functional.cross_entropy(model(points), arms)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch} loss={loss.item():.4f}")
        accelerator.save_state(args.checkpoint_dir / f"epoch-{epoch}")
        if accelerator.is_main_process:
            shutil.rmtree(args.checkpoint_dir / f"epoch-{epoch - 2}", ignore_errors=True)

    accelerator.save_model(model, args.model_dir)
    weights = sum(one.double().abs().sum() for one in model.parameters())
    print(f"world_size={accelerator.num_processes} weights={weights:.9f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
