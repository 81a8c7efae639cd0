"""Trains a tiny GPT-2 on the bytes of Python's own help texts, with Transformers' Trainer."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed


@dataclass
class ScriptArguments:
    model_dir: str
    block_size: int = 64


def main() -> None:
    own, settings = HfArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(settings.seed)
    blocks = torch.tensor(list("\n".join(topics.values()).encode())).split(own.block_size)[:-1]
    shape = {"n_positions": own.block_size, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **shape))

    trainer = Trainer(model, settings, train_dataset=[{"input_ids": block, "labels": block} for block in blocks])
    trainer.train(resume_from_checkpoint=settings.resume_from_checkpoint)
    trainer.save_model(own.model_dir)
    print(f"world_size={settings.world_size} weights={sum(one.double().abs().sum() for one in model.parameters()):.9f}")


if __name__ == "__main__":
    main()
