# Transformers' Trainer on two nodes. Its output_dir is the checkpoint folder, and the model is saved apart from that.
name: transformers
source: transformers/
requirements: requirements.txt
instance: ml.g4dn.xlarge
nodes: 2
max_runtime: 1h
checkpoints: {sync: agent}
hyperparameters:              # any of TrainingArguments
  max_steps: 100
  learning_rate: 0.003
  save_steps: 20
  save_total_limit: 2
  logging_steps: 10
  report_to: tensorboard
  disable_tqdm: true
tensorboard: true
env: {TENSORBOARD_LOGGING_DIR: "${tensorboard_dir}"}
train: train.py --output_dir ${checkpoint_dir} --model_dir ${model_dir} ${hyperparameters}
resume: {from: "checkpoint-*", args: "--resume_from_checkpoint ${checkpoint}"}
metrics: {loss: "'loss': '?([0-9.e+-]+)"}
local:
  hyperparameters: {use_cpu: true, ddp_backend: gloo}   # without these, ranks on CPUs each train alone
