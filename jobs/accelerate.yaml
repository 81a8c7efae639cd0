# Your own loop with Accelerate, on two nodes. orchestrator starts the ranks, so there is no `accelerate launch`.
name: accelerate
source: accelerate/
requirements: requirements.txt
instance: ml.g4dn.xlarge
nodes: 2
max_runtime: 1h
checkpoints: {sync: agent}
hyperparameters: {epochs: 10, lr: 0.01}
train: train.py --checkpoint-dir ${checkpoint_dir} --model-dir ${model_dir} ${hyperparameters}
resume: {from: "epoch-*", args: "--resume ${checkpoint}"}
metrics: {loss: 'loss=([0-9.e+-]+)'}
local:
  env: {ACCELERATE_USE_CPU: "true"}   # without it, ranks on CPUs each train alone
