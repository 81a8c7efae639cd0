# Fine-tunes a pretrained language model from Hugging Face, sharded over all ranks with FSDP.
# Each rank saves its own shard. `finalize` merges them into one model that `from_pretrained` loads.
# It learns Python's own help texts. For yours, add an input with .txt files, and `--text ${inputs.NAME}` to train.
name: fsdp
source: fsdp/
requirements: requirements.txt
instance: ml.g5.xlarge
nodes: 2
max_runtime: 2h
checkpoints: {sync: agent}
hyperparameters:
  model: distilbert/distilgpt2    # any causal language model, by its name or folder
  steps: 300
  save-every: 100
  batch-size: 8                   # for each rank
  block-size: 256
  lr: 1e-4
prepare: python download.py ${hp.model}
train: train.py --checkpoint-dir ${checkpoint_dir} ${hyperparameters}
resume: {from: "step-*", args: "--resume ${checkpoint}"}
finalize: python merge.py ${hp.model} ${checkpoint_dir}/step-${hp.steps} ${model_dir}
metrics: {loss: ' loss=([0-9.e+-]+)', held_out_loss: 'held_out_loss=([0-9.e+-]+)'}
local:
  hyperparameters: {steps: 8, save-every: 4, batch-size: 2, block-size: 64}
