# Wan 1.3B on one NVIDIA H100. Not run on that GPU. `compile` stays off: it made a step no faster when an earlier
# version was timed on an H200.
base: wan-1.3b
samples:
  every: 1000
trainer:
  accumulate_grad_batches: 8
