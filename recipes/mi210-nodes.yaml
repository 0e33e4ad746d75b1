# Four nodes of eight MI210s, with DDP. Not run on those GPUs.
# Launch it with examples/train.sbatch, or with torchrun on each node.
base: mi210-8
trainer:
  num_nodes: 4 # 32 clips a step
  max_steps: 2500 # the same total number of clips as mi210-8
