# The MEV paper's adapter design. To match its hardware too, add `--base mi210-8`. To match its data, which squeezes
# each group of events into 81 frames, make the cache with `mev-wan prepare --paper`.
base: wan-1.3b # or another, with --base
out: runs/paper
adapter:
  event_preset: paper # ReRoPE's rotation, without our bias
  branch_rank: null # a full-rank attention layer in each block, initialised as a copy of the text attention
  captions_in_text: false # only that layer reads the captions
  given_frames: false # no conditioning frames or keyframes
