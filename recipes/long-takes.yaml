# Takes past Wan's 81 frames. Self-attention reads a window, so a step's cost follows the take's length, and the
# adapter then samples with the same window. Four ranks share each take, and FSDP2 shards the weights.
# Not run on several GPUs.
base: wan-1.3b
adapter:
  window: 21
parallel:
  fsdp: true
  context: 4
trainer:
  devices: 8
  accumulate_grad_batches: 4
