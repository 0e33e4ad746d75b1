# One AMD MI210. Not run on the card: see docs/rocm.md.
base: wan-1.3b
samples:
  every: 1000
trainer:
  accumulate_grad_batches: 8 # 8 clips a step
