# Baseline: the paper's design without annotated times. The events are cut from one caption at words such as "then",
# and get equal lengths. It needs a cache from `mev-wan prepare --baselines`.
base: wan-1.3b # or another, with --base
out: runs/ultra-wan
adapter:
  event_preset: paper
data:
  captions: cut
