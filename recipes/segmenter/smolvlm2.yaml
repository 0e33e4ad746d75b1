# The segmenter on SmolVLM2-256M, small enough for a CPU. qwen3-vl.yaml explains every key.
base: qwen3-vl.yaml
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
save_every: 50
gradient_checkpointing: false

data:
  max_seconds: 6 # the window that `dataset segment` chooses for this frame budget
  max_frames: 8 # the frozen vision tower takes most of a step's time; with a GPU, use 64
  max_side: 512 # the model's native input size
  num_workers: 0

optimizer:
  learning_rate: 1.0e-4
  warmup_steps: 2

validation: { every: 50, count: 6 }

trainer:
  precision: 32-true # bf16-mixed is faster on a GPU, or a CPU with AVX-512 BF16
  max_steps: 200
  accumulate_grad_batches: 1
