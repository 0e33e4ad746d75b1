# The segmenter on Qwen3-VL, with every key explained. The language model trains; the vision tower and projector do not.
# "paper" marks the MEV paper's choices. All others are ours, and none has been run on Qwen's real weights or on a GPU.
model: Qwen/Qwen3-VL-2B-Instruct # the family is the paper's. Any image-text repo or folder; see fsdp for larger ones.
annotations: data/annotations/mev.json # any format that `mev-wan inspect` reads
videos: data # loose files, tar shards, or a release's root
time_unit: null # of a table whose header states none: s, ms, or a rate such as 25fps
split: null # a manifest from `mev-wan dataset split`, to keep test takes out; null trains on every take
out: runs/segmenter # run the same command again to resume; the result is its model/ folder
targets: [status, timestamps, explanation] # paper. Each clip is asked once for each.
seed: 0
save_every: 250 # steps; a checkpoint takes 12 bytes for each trained parameter
keep_checkpoints: 2
allow_changes: false # true resumes even though a setting or the data has changed
gradient_checkpointing: true
fsdp: false # false: DDP, with 16 bytes a trained parameter on every GPU. true: FSDP2 shares those out in each node.

data:
  max_seconds: 30 # a longer take is cut into equal clips
  max_frames: 240 # 30 s at the paper's 8 frames a second. The saved model keeps this budget, and the next.
  max_side: 384 # pixels; a 16:9 frame is then 84 tokens
  single_event_share: 0.25 # the share of clips that are one event of a take, so that "single" is learned too
  num_workers: 4

optimizer: # AdamW unless `name` says otherwise, as in wan-1.3b.yaml
  learning_rate: 1.0e-5
  weight_decay: 0.01
  warmup_steps: 50
  final_rate_factor: 0.1

validation: # the loss on the manifest's validation split, if it has one
  every: 250 # steps; null for never
  count: 32

trainer: # arguments of Lightning's Trainer. Each device takes one clip at a time.
  devices: 1
  precision: bf16-mixed
  max_steps: 2000
  accumulate_grad_batches: 16
  gradient_clip_val: 1.0
