# One node of eight MI210s, with DDP. Not run on those GPUs.
base: mi210-1
trainer:
  devices: 8
  accumulate_grad_batches: 1 # 8 clips a step
