cache: cache
out: run
save_every: 2
adapter: {lora_rank: 2, lora_alpha: 4}
data: {batch_size: 2, num_workers: 0}
optimizer: {learning_rate: 0.01, warmup_steps: 0}
trainer: {accelerator: cpu, devices: 1, precision: 32-true, max_steps: 4}
