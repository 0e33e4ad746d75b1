# Wan2.1-T2V-14B or Wan2.2-T2V-A14B on one GPU of 80 GB. The frozen base takes 28 GB in bfloat16, and half of that
# with `--quantise int8`. Not run on either model's real weights, or on such a GPU.
base: wan-1.3b
keep_attention: false # keeping the self-attention outputs of 40 blocks would take 13 GB at 81 frames of 480p
flow:
  expert_steps: 10 # Wan2.2 switches experts less often, since each switch moves both between GPU and main memory
trainer:
  accumulate_grad_batches: 8
