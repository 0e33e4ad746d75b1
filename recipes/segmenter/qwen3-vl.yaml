# The segmenter on Qwen3-VL, with every key explained. The language model trains; the vision tower and projector do not.
# "paper" marks a choice from the MEV paper. The others are ours, and none has been run on Qwen's real weights or a GPU.
model: Qwen/Qwen3-VL-2B-Instruct # the paper's model family. Any image-text repo or folder works; see fsdp.
annotations: data/annotations/mev.json # any format that `mev-wan inspect` reads
videos: data # a folder of video files or tar shards, or the root of a MEV release
time_unit: null # for annotations that state no unit: s, ms, or a frame rate such as 25fps
split: null # a manifest from `mev-wan dataset split`, to hold videos out; null trains on every video
out: runs/segmenter # run the same command again to resume; the result is its model/ folder
targets: [status, timestamps, explanation] # paper. Each clip gives one example for each target.
seed: 0
save_every: 250 # steps; a checkpoint takes 12 bytes for each trained parameter
keep_checkpoints: 2
allow_changes: false # true resumes even though a setting or the data has changed
gradient_checkpointing: true
fsdp: false # false: DDP, with 16 bytes a trained parameter on every GPU. true: FSDP2 shards those within each node.

data:
  max_seconds: 30 # a longer video is cut into equal clips
  max_frames: 240 # 30 s at the paper's 8 frames a second. The saved model remembers this limit and max_side.
  max_side: 384 # pixels; a 16:9 frame is then 84 tokens
  single_event_share: 0.25 # the share of clips that show one event, so that the model also learns to answer "single"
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
