# The job of `orchestrator doctor --job`.
name: doctor
source: .
instance: ml.m5.large
nodes: 2
max_runtime: 15m
hyperparameters: {words: two wörds, number: 1e-3}
env: {NCCL_DEBUG: INFO}   # NCCL then says which network it chose
prepare: script.py prepare
train: script.py train
finalize: script.py finalize
resume: {from: "step-*", args: "${checkpoint}"}
restarts: 2
model_from: all
artifacts: [artifact.bin]
sagemaker:
  AlgorithmSpecification:
    MetricDefinitions:   # the second tells a `^` that does not match from metrics that do not come at all
      - {Name: anchored, Regex: '^\[rank 0\] metric=([0-9]+)'}
      - {Name: unanchored, Regex: 'metric=([0-9]+)'}
