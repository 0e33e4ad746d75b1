# Wan2.1-T2V-1.3B on one GPU, with every key explained. The other Wan recipes use this one as their `base`.
# "paper" marks a value from the MEV paper. The others are our choices, and none has been run on Wan's real weights.
cache: cache/mev # from `mev-wan prepare`
out: runs/first # run the same command again to resume
model: null # null: the model that the cache was prepared with
init: null # an adapter to start from; its design replaces the `adapter` section
seed: 0
save_every: 250 # steps between checkpoints
keep_checkpoints: 2 # older ones are deleted
allow_changes: false # true resumes even though a setting or the data has changed
ema_decay: 0.999 # save a moving average of the weights as the adapter; null saves the last weights

quantise: null # int8 halves the memory of the frozen base; it needs torchao (the `quantised` extra)
gradient_checkpointing: true
keep_attention: true # with checkpointing, keep self-attention's output and do not recompute it: 3 GB at 81 frames
compile: false # true applies torch.compile to a transformer block, and reuses the result for all thirty
attention_backend: null # null: torch's choice; or one of diffusers' names, such as _native_flash or xformers

adapter:
  lora_rank: 32 # paper
  lora_targets: null # null: attention and feed-forward; or the endings of linear layers' names, such as [to_q, to_v]
  # These keys are shown at their defaults. The paper's presets change some of the defaults: see paper.yaml.
  # lora_alpha: 32 # equal to lora_rank unless it is set
  # event_preset: default # the binding (docs/bindings.md): ReRoPE with our bias, or another, such as mine(width=2)
  # text_binding: default # the binding in the text attention; the same as event_preset unless it is set
  # branch_rank: 8 # the event branch's rank; null for a full-rank attention layer, and 0 for no branch
  # captions_in_text: true # the captions also enter the text attention, as they do with no adapter
  # given_frames: true # learn conditioning frames, to start from a picture, continue a clip or redo a span
  # keyframes: true # also learn to pass through a picture at any time
  window: null # limit self-attention to this many latent frames, from 5 to 21; null for no limit. See long-takes.yaml.

data:
  batch_size: 1 # on each device
  num_workers: 2
  prompt: random # which global caption to use: short, middle, long, or a random one each time
  captions: annotated # or cut, for the Ultra-Wan baseline
  # `prepare --paper` squeezes any group of events into 81 frames, so it may play several times too fast.
  max_speedup: null # paper. null keeps every group; 2 keeps those that play at up to twice their real speed.

flow:
  shift: null # null: the shift of the model's scheduler, 3 for this model
  sampling_shift: null # the adapter's shift when generating; null: the model's recommended shift, or else `shift`
  distribution: uniform # of the timesteps, before the shift; or logit_normal, with the mean and deviation below
  logit_mean: 0
  logit_std: 1
  expert_steps: 1 # Wan2.2's two experts train in turns of this many steps
  drop_conditions: 0.1 # the share of samples with no prompt and no events, as in guidance's unconditional pass

optimizer: # with a linear warm-up and a cosine decay
  name: null # null: AdamW; or another class of torch.optim, or any by its full path
  options: null # its other arguments, such as {betas: [0.9, 0.99]}
  learning_rate: 1.0e-4
  gate_rate_factor: 20 # the event branch's gates learn this much faster, since they start near zero
  weight_decay: 0.01
  warmup_steps: 100
  final_rate_factor: 0.1 # the learning rate decays to this share of its peak

parallel:
  fsdp: false # false: DDP. true: FSDP2, which shards the weights and the optimizer within each node.
  context: 1 # context parallelism: this many ranks divide each clip's tokens; it must divide the 12 heads

validation: # the loss with the same noise every time, on the cache's validation split
  every: 250 # steps; null for never
  count: 32 # samples to validate on

samples: # generate videos for validation timelines during training, into samples/
  every: null # steps; null for never
  count: 1 # videos each time
  steps: 25 # denoising steps for each video

trainer: # arguments of Lightning's Trainer, such as lists of loggers and callbacks
  devices: 1
  precision: bf16-mixed # a bfloat16 base under a float32 adapter
  max_steps: 10000
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
