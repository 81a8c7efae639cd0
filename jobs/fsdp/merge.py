"""Runs once, on the leader, which has all nodes' shards by then: merge.py PRETRAINED CHECKPOINT MODEL_DIR."""

import sys

import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

pretrained, checkpoint, model_dir = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
dcp.load({"model": model.state_dict()}, checkpoint_id=checkpoint, no_dist=True)  # in place, and not the optimizer
model.save_pretrained(model_dir)
AutoTokenizer.from_pretrained(pretrained).save_pretrained(model_dir)
print(f"merged weights={sum(one.double().abs().sum() for one in model.parameters()):.9f}")
