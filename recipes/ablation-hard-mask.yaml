# Baseline: the paper's design with a hard mask, so that a frame attends only to the events that it lies in.
base: wan-1.3b # or another, with --base
out: runs/hard-mask
adapter:
  event_preset: hard-mask
