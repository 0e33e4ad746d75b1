# One NVIDIA H100. Not run on the card; on an H200, compiling made a step no faster.
base: wan-1.3b
samples:
  every: 1000
trainer:
  accumulate_grad_batches: 8
