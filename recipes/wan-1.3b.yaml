# Wan2.1-T2V-1.3B on one GPU, with every key explained. The other Wan recipes are a few lines over this one.
# "paper" marks the MEV paper's values. All others are our choice, and none has been run on Wan's real weights.
cache: cache/mev # from `mev-wan prepare`
out: runs/first # run the same command again to resume
model: null # null: the model that the cache was prepared with
init: null # an adapter to start from, in its own design
seed: 0
save_every: 250 # steps
keep_checkpoints: 2
allow_changes: false # true resumes even though a setting or the data has changed
ema_decay: 0.999 # the adapter is this moving average of the weights; null for the last weights

quantise: null # int8 halves the frozen base, with torchao (the `quantised` extra)
gradient_checkpointing: true
keep_attention: true # under checkpointing, keep self-attention's output: 3 GB more at 81 frames, and less to recompute
compile: false # true compiles one block for all thirty
attention_backend: null # null: torch's choice; or one of diffusers' names, such as _native_flash or xformers

adapter:
  lora_rank: 32 # paper
  lora_targets: null # null: attention and feed-forward; or the endings of linear layers' names, such as [to_q, to_v]
  # These are shown at their defaults. The paper's presets start from the paper's design: see paper.yaml.
  # lora_alpha: 32 # the rank
  # event_preset: default # the binding: ReRoPE with a window; or another, with any arguments, as mine(width=2)
  # text_binding: default # the text attention's; it follows event_preset
  # branch_rank: 8 # of the event branch's update to the text attention; null for a whole layer, 0 for no branch
  # captions_in_text: true # the captions also join the text attention, as they do with no adapter
  # given_frames: true # learn to start from a picture, go on from a clip and redo a span
  # keyframes: true # and to pass through pictures at any time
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
  sampling_shift: null # the adapter's, when it generates; null: the model's advised shift, or else `shift`
  distribution: uniform # of the timesteps, before the shift; or logit_normal, with the next two
  logit_mean: 0
  logit_std: 1
  expert_steps: 1 # Wan2.2's two experts take turns of this many steps
  drop_conditions: 0.1 # the share of samples with no prompt and no events, as in guidance's unconditional pass

optimizer: # with a linear warm-up and a cosine decay
  name: null # null: AdamW; or another class of torch.optim, or any by its full path
  options: null # its other arguments, such as {betas: [0.9, 0.99]}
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

trainer: # arguments of Lightning's Trainer, such as lists of loggers and callbacks
  devices: 1
  precision: bf16-mixed # a bfloat16 base under a float32 adapter
  max_steps: 10000
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
