# Baseline: the paper's design with ordinary RoPE on time in seconds, which is not rescaled by each event's length.
base: wan-1.3b # or another, with --base
out: runs/plain-rope
adapter:
  event_preset: plain-rope
