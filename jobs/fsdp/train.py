"""Fine-tunes a causal language model whose weights and optimizer are sharded over the ranks."""

import argparse
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

HELD_OUT_BLOCKS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a folder of .txt files")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--block-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--checkpoint-dir", type=Path, required=True)
    parser.add_argument("--resume", type=Path)
    return parser.parse_args()


def read_blocks(args: argparse.Namespace) -> torch.Tensor:
    """Return the text's tokens, in rows of one length and in a shuffled order that is the same on every rank."""
    texts = [file.read_text() for file in sorted(args.text.rglob("*.txt"))] if args.text else topics.values()
    tokens = AutoTokenizer.from_pretrained(args.model)("\n\n".join(texts), verbose=False)["input_ids"]
    blocks = torch.tensor(tokens).unfold(0, args.block_size, args.block_size)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]


def sharded_model(name: str, device: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, blocks: torch.Tensor) -> float:
    """Every rank must call this, as each holds only a part of the model."""
    loss = model.eval()(blocks, labels=blocks).loss.item()
    model.train().reshard()  # without a backward pass, the outermost parameters would stay gathered
    return loss


def main() -> None:
    args, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    blocks = read_blocks(args).to(device)
    held_out, blocks = blocks[:HELD_OUT_BLOCKS], blocks[HELD_OUT_BLOCKS:]
    model = sharded_model(args.model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    def state_at(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if args.resume:
        dcp.load(state := state_at(0), checkpoint_id=args.resume)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]
    print(f"step {done} held_out_loss={held_out_loss(model, held_out):.4f}")

    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step * world_size + rank)  # so that a resumed run has the same batches and dropout
        batch = blocks[torch.randint(len(blocks), (args.batch_size,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss={loss.item():.4f}")
        if step % args.save_every == 0 or step == args.steps:
            dcp.save(state_at(step), checkpoint_id=args.checkpoint_dir / f"step-{step}")
            if rank == 0:  # orchestrator removes the other nodes' shards of it
                shutil.rmtree(args.checkpoint_dir / f"step-{step - 2 * args.save_every}", ignore_errors=True)

    print(f"step {args.steps} held_out_loss={held_out_loss(model, held_out):.4f}")
    weights = sum(one.full_tensor().double().abs().sum() for one in model.parameters())
    print(f"world_size={world_size} weights={weights:.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
