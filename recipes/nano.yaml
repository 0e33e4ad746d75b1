# The demo's recipe: an adapter for the toy model nano, small enough to train on a CPU.
cache: cache/nano
out: runs/nano
gradient_checkpointing: false

adapter:
  lora_rank: 32

data:
  batch_size: 16

optimizer:
  learning_rate: 1.0e-3
  gate_rate_factor: 20
  warmup_steps: 20
  final_rate_factor: 0.02

trainer:
  devices: 1
  max_steps: 500
  gradient_clip_val: 1.0
