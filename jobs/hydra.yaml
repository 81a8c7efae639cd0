# A Hydra application on two nodes. Each hyperparameter is an override, so a nested one has a dotted name.
name: hydra
source: hydra/
requirements: pyproject.toml
instance: ml.g4dn.xlarge
nodes: 2
max_runtime: 1h
checkpoints: {sync: agent}
hyperparameters: {epochs: 10, optimizer.lr: 0.01}
train: >-
  train.py hydra.run.dir=${output_dir} checkpoint_dir=${checkpoint_dir} model_dir=${model_dir}
  ${hyperparameters:assign}
resume: {from: last.pt, args: "resume=${checkpoint}"}
metrics: {loss: 'loss=([0-9.e+-]+)'}
