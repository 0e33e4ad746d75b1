# Baseline: a LoRA with no event branch, trained on one prompt that lists all the events.
# It needs a cache from `mev-wan prepare --baselines`.
base: wan-1.3b # or another, with --base
out: runs/flat
adapter:
  event_preset: flat
