epochs: 10
width: 64
optimizer:
  _target_: torch.optim.Adam
  lr: 0.01
checkpoint_dir: ???
model_dir: ???
resume: null
