"""Learns which arm of a spiral a point is on, with DistributedDataParallel and settings from Hydra."""

import os
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int, seed: int) -> TensorDataset:
    """Points on three arms of a spiral, each labelled with its arm."""
    generator = torch.Generator().manual_seed(seed)
    radius, arm = torch.rand(count, generator=generator), torch.arange(count) % 3
    angle = 4 * radius + arm * 2 * torch.pi / 3 + 0.15 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config: DictConfig) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, config.width), nn.ReLU(), nn.Linear(config.width, 3)).to(device)
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    first_epoch = 1
    if config.resume:
        state = torch.load(config.resume, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(first_epoch, config.epochs + 1):
        for points, arms in DataLoader(spirals(2048, seed=dist.get_rank()), 16):
            loss = nn.functional.cross_entropy(parallel(points.to(device)), arms.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss={loss.item():.4f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(config.checkpoint_dir, "last.pt"))

    if dist.get_rank() == 0:
        torch.save(model.state_dict(), Path(config.model_dir, "model.pt"))
    weights = sum(one.double().abs().sum() for one in model.parameters())
    print(f"world_size={dist.get_world_size()} weights={weights:.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
