# A LoRA with no event branch. The captions enter the text attention, as they do with no adapter.
# Exporting the LoRA for diffusers or ComfyUI then leaves out no weights.
base: wan-1.3b # or another, with --base
out: runs/lora-only
adapter:
  branch_rank: 0
