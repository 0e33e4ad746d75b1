# Wan 1.3B on one GPU of 24 GB. To save memory, it recomputes self-attention in the backward pass and keeps no moving
# average of the weights. Not run on such a GPU. If it does not fit, prepare the cache with fewer frames.
base: wan-1.3b
keep_attention: false
ema_decay: null
trainer:
  accumulate_grad_batches: 8
