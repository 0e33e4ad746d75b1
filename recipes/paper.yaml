# The MEV paper's design. For its hardware too, add `--base mi210-8`. Its data squeezes each group of events into
# 81 frames: make its cache with `mev-wan prepare --paper`.
base: wan-1.3b # or another, with --base
out: runs/paper
adapter:
  event_preset: paper # ReRoPE's rotation with no window
  branch_rank: null # a whole attention layer in each block, which starts as a copy of the text attention
  captions_in_text: false # only that layer reads the captions
  given_frames: false
