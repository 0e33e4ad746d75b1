# No event branch: the captions join the text attention as they do with no adapter, and a LoRA learns from there.
# The whole adapter then exports as a plain LoRA.
base: wan-1.3b # or another, with --base
out: runs/lora-only
adapter:
  branch_rank: 0
