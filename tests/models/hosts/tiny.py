"""Stock LTX-Video and CogVideoX at a tiny width, on random weights, with their real strides."""

import string

import diffusers
import torch
from transformers import T5Config, T5EncoderModel, T5Tokenizer

from tests.fixtures import TEXT_DIM

KINDS = ["ltx", "cogvideox", "cogvideox-1.5"]
TEXT_LENGTH = 12
FRAMES = 6


def stock_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    if kind == "ltx":
        sizes |= {"cross_attention_dim": 32, "caption_channels": TEXT_DIM}
        model = diffusers.LTXVideoTransformer3DModel(**sizes | changes)
    else:
        sizes |= {"text_embed_dim": TEXT_DIM, "time_embed_dim": 8, "max_text_seq_length": TEXT_LENGTH}
        sizes |= {"sample_height": 4, "sample_width": 4, "sample_frames": 9}
        if kind == "cogvideox-1.5":
            sizes |= {"patch_size_t": 2, "patch_bias": False, "use_rotary_positional_embeddings": True}
        model = diffusers.CogVideoXTransformer3DModel(**sizes | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:  # ones and zeros would hide a norm that is skipped or mixed up
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def denoise(model, **more):
    """[B, F, values] for two fixed videos of six latent frames."""
    random = torch.Generator().manual_seed(1)
    latents = torch.randn(2, FRAMES, 4, 4, 4, generator=random).to(model.dtype)
    text, timestep = torch.randn(2, TEXT_LENGTH, TEXT_DIM, generator=random).to(model.dtype), torch.tensor([900, 50])
    if isinstance(model, diffusers.LTXVideoTransformer3DModel):
        latents, mask = latents.flatten(1, 3), (torch.arange(TEXT_LENGTH) < torch.tensor([[5], [9]])).long()
        more = {"encoder_attention_mask": mask, "num_frames": FRAMES, "height": 4, "width": 4} | more
    return model(latents, text, timestep, **more).sample.reshape(2, FRAMES, -1)


def text_parts():
    words = ["▁", *string.ascii_lowercase, "▁the", "▁ball", "▁moves"]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((word, -1.0) for word in words)]
    tokenizer = T5Tokenizer(vocab=vocabulary, extra_ids=0)
    config = T5Config(vocab_size=len(tokenizer), d_model=TEXT_DIM, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return {"tokenizer": tokenizer, "text_encoder": T5EncoderModel(config).eval()}


def stock_pipeline(kind):
    parts = {"transformer": stock_model(kind), **text_parts()}
    if kind == "ltx":
        widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
        depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
        vae = diffusers.AutoencoderKLLTXVideo(latent_channels=4, **widths, **depths)
        pipe = diffusers.LTXPipeline(vae=vae, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts)
    else:
        sizes = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
        vae = diffusers.AutoencoderKLCogVideoX(latent_channels=4, **sizes)
        pipe = diffusers.CogVideoXPipeline(vae=vae, scheduler=diffusers.CogVideoXDDIMScheduler(), **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe
