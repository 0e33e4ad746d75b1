# Clips longer than Wan's 81 frames. Self-attention is limited to a window, so a step's cost grows linearly with the
# clip's length, and the adapter later generates with the same window. Four ranks divide each clip's tokens, and FSDP2
# shards the weights. Not run on several GPUs.
base: wan-1.3b
adapter:
  window: 21
parallel:
  fsdp: true
  context: 4
trainer:
  devices: 8
  accumulate_grad_batches: 4
