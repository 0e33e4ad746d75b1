# Wan 1.3B on one AMD MI210. Not run on that GPU: see docs/rocm.md.
base: wan-1.3b
samples:
  every: 1000
trainer:
  accumulate_grad_batches: 8 # 8 clips a step
