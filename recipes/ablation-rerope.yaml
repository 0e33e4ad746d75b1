# The paper's design and its binding, to compare with the other ablations: ReRoPE's rotation, without our bias.
base: wan-1.3b # or another, with --base
out: runs/rerope
adapter:
  event_preset: paper
