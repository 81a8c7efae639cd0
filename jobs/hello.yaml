# Plain DistributedDataParallel on two nodes of one rank each, done in seconds.
name: hello
source: hello/
instance: ml.m5.large
nodes: 2
max_runtime: 15m
hyperparameters: {epochs: 8, lr: 0.1, pause: 0.5}   # the pause gives `orchestrator drill` time for a fault
train: train.py ${hyperparameters} --model-dir ${model_dir} --checkpoint-dir ${checkpoint_dir}
resume: {from: last.pt, args: "--resume ${checkpoint}"}
metrics: {loss: 'loss=([0-9.e+-]+)'}
