"""nano's base transformer. It learns from flat prompts that list the events in order, and so is a fair baseline."""

import numpy as np
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import mse_loss, pad

from mev_wan.models.vae import encode_frames
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.progress import track
from mev_wan.toy import world
from mev_wan.toy.nano.optimise import minimise
from mev_wan.toy.nano.text import random_flat_prompt
from mev_wan.training.flow import sample_flow

BATCH_SIZE = 32
FLOW_SHIFT = 5.0
TEXT_LENGTH = 512  # Wan's
USES_OF_A_CLIP = 24


def train_transformer(
    encoders: WanPipeline, steps: int, rng: np.random.Generator, max_events: int = world.MAX_EVENTS
) -> WanTransformer3DModel:
    """`encoders` holds the VAE, the tokenizer and the text encoder."""
    count = BATCH_SIZE * (steps // USES_OF_A_CLIP + 1)
    timelines = [world.random_timeline(rng, max_events=max_events) for _ in range(count)]
    firsts = track(range(0, count, BATCH_SIZE), "nano: clips")
    clips = (np.stack([world.render(t, rng) for t in timelines[first : first + BATCH_SIZE]]) for first in firsts)
    latents = torch.cat([encode_frames(encoders.vae, batch) for batch in clips])

    stock = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        text_dim=encoders.text_encoder.config.d_model,
        freq_dim=64,
        ffn_dim=384,
        num_layers=4,
    )
    for block in stock.blocks:  # sharper attention from the start, or 480 padding tokens drown the words
        torch.nn.init.constant_(block.attn2.norm_q.weight, 1.5)
        torch.nn.init.constant_(block.attn2.norm_k.weight, 1.5)
    model = MEVWanTransformer3DModel.from_wan(stock, event_preset=None)  # the same weights, with a faster pass
    model.compile_repeated_blocks(fullgraph=True)

    def prompt_for(index: int) -> str:
        """One in ten is empty, for guidance, and one in twenty names the scene alone."""
        return rng.choice(["", world.PROMPT, random_flat_prompt(timelines[index], rng)], p=[0.1, 0.05, 0.85])

    def loss_at(_: int) -> Tensor:
        picks = rng.integers(len(timelines), size=BATCH_SIZE)
        batch = encoders.tokenizer([prompt_for(index) for index in picks], padding=True, return_tensors="pt")
        with torch.no_grad():
            text = encoders.text_encoder(**batch).last_hidden_state * batch.attention_mask[..., None]
        flow = sample_flow(latents[picks], FLOW_SHIFT)
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):  # faster than flash at 52 tokens
            prediction = model(flow.noisy, flow.timestep, pad(text, (0, 0, 0, TEXT_LENGTH - text.shape[1]))).sample
        return mse_loss(prediction.float(), flow.velocity)

    minimise("nano: transformer", model, loss_at, steps, learning_rate=2e-3)
    return stock.eval()
