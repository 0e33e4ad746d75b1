# Wan2.1-T2V-1.3B on one GPU, with every key explained. The other Wan recipes are a few lines over this one.
# "paper" marks the MEV paper's values. All others are our choice, and none has been run on Wan's real weights.
cache: cache/mev # from `mev-wan prepare`
out: runs/first # run the same command again to resume
model: null # null: the model that the cache was prepared with
seed: 0
save_every: 250 # steps
keep_checkpoints: 2
allow_changes: false # true resumes even though a setting or the data has changed
ema_decay: 0.999 # the adapter is this moving average of the weights; null for the last weights

gradient_checkpointing: true
keep_attention: true # under checkpointing, keep self-attention's output: 3 GB more at 81 frames, and less to recompute
compile: false # true compiles one block for all thirty
attention_backend: null # null: torch's choice; or one of diffusers' names, such as _native_flash or xformers

adapter:
  lora_rank: 32 # paper
  lora_alpha: 32
  event_preset: default # ReRoPE with a window. `paper` is the rotation alone; see the ablation recipes for the rest.
  window: null # latent frames that self-attention reads, from 5 to 21; null for all. See long-takes.

data:
  batch_size: 1 # on each device
  num_workers: 2
  prompt: random # the global caption: short, middle, long, or one of them at random
  captions: annotated
  # A group of 5 s events squeezed into 81 frames plays several times too fast.
  max_speedup: null # paper: null keeps every group. 2 keeps those at most twice as fast as life.

flow:
  shift: null # null: the shift of the model's scheduler, 3 for this model
  drop_conditions: 0.1 # the share of samples with no prompt and no events, as in guidance's unconditional pass

optimizer: # AdamW, with a linear warm-up and a cosine decay
  learning_rate: 1.0e-4
  gate_rate_factor: 20 # the gates start near zero and have far to go
  weight_decay: 0.01
  warmup_steps: 100
  final_rate_factor: 0.1

parallel:
  fsdp: false # false: DDP. true: FSDP2, which shards the weights and the optimizer within each node.
  context: 1 # this many neighbouring ranks share each take's tokens; it must divide the 12 heads

validation: # the loss at fixed noise, on the cache's validation split
  every: 250 # steps; null for never
  count: 32

samples: # videos of validation timelines, in samples/
  every: null # steps; null for never
  count: 1
  steps: 25 # of denoising

trainer: # arguments of Lightning's Trainer, such as any logger
  devices: 1
  precision: bf16-mixed # a bfloat16 base under a float32 adapter
  max_steps: 10000
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
