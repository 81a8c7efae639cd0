# Lightning's Trainer on two nodes. It must be told the job's size, and is given its checkpoint as an argument.
name: lightning
source: lightning/
requirements: requirements.txt
instance: ml.g4dn.xlarge
nodes: 2
max_runtime: 1h
checkpoints: {sync: agent}
hyperparameters: {epochs: 10, lr: 0.01}
train: train.py --nodes ${nodes} --devices ${procs_per_node} --checkpoint-dir ${checkpoint_dir} ${hyperparameters}
resume: {from: last.ckpt, args: "--resume ${checkpoint}"}
artifacts: ["${checkpoint_dir}/last.ckpt"]
metrics: {loss: 'loss=([0-9.e+-]+)', accuracy: 'accuracy=([0-9.]+)'}
