"""Learns which arm of a spiral a point is on, with Lightning."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int, seed: int) -> TensorDataset:
    """Points on three arms of a spiral, each labelled with its arm."""
    generator = torch.Generator().manual_seed(seed)
    radius, arm = torch.rand(count, generator=generator), torch.arange(count) % 3
    angle = 4 * radius + arm * 2 * torch.pi / 3 + 0.15 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        logits, arms = self.layers(batch[0]), batch[1]
        self.log("loss", nn.functional.cross_entropy(logits, arms), sync_dist=True)
        self.log("accuracy", (logits.argmax(1) == arms).float().mean(), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        scores = self.trainer.callback_metrics
        self.print(f"epoch {self.current_epoch} loss={scores['loss']:.4f} accuracy={scores['accuracy']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--checkpoint-dir", required=True)
    parser.add_argument("--resume")
    args = parser.parse_args()

    lightning.seed_everything(0)
    model = Classifier(args.lr)
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        strategy="ddp",
        num_nodes=args.nodes,
        devices=args.devices,
        # Without the counter, a resumed run writes last.ckpt again rather than last-v1.ckpt.
        callbacks=[ModelCheckpoint(args.checkpoint_dir, save_last=True, enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
    )
    training, validation = DataLoader(spirals(3072, 0), 16, shuffle=True), DataLoader(spirals(384, 1), 64)
    trainer.fit(model, training, validation, ckpt_path=args.resume)
    print(f"world_size={trainer.world_size} weights={sum(one.double().abs().sum() for one in model.parameters()):.9f}")


if __name__ == "__main__":
    main()
