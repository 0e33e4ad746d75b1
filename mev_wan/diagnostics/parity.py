"""Our results against stock diffusers', on a user's own weights. One part is in memory at a time.

Rounding error grows with a model's depth, so what counts as agreement is measured on the model itself.
"""

import gc
import json
import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanVACEPipeline, WanVideoToVideoPipeline
from torch import Tensor

from mev_wan.files.stored import open_tensors
from mev_wan.models.folder import COMPONENTS, ModelFolder
from mev_wan.models.sampling import is_vace
from mev_wan.models.vae import decode_latents, encode_frames, to_frames
from mev_wan.models.vae.wan import LEAST_PSNR, PIECE, WanDecoder, decoding_dtype
from mev_wan.models.vocabulary import known_words
from mev_wan.models.wan.checkpoint_keys import is_diffusers_layout
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.text import pad_texts

NOISE_FACTOR = 3
FLOOR = 1e-4
CEILING = 0.2  # to allow more would be to check nothing
TF32_EPS = 2**-10


class StockCheck(NamedTuple):
    """Each figure is ‖result − expected‖ / ‖expected‖."""

    name: str
    difference: float
    noise: float | None  # None where what is allowed does not depend on it
    allowed: float

    @property
    def ok(self) -> bool:
        return self.difference <= self.allowed


def judge(name: str, result: Tensor, expected: Tensor, again: Tensor | None = None, floor: float = FLOOR) -> StockCheck:
    """`again` is `expected`, computed once more from `nudged` inputs: how far it moves is the noise."""
    noise = None if again is None else _distance(again, expected)
    allowed = 0.0 if noise is None else min(CEILING, max(floor, NOISE_FACTOR * noise))
    return StockCheck(name, _distance(result, expected), noise, allowed)


def nudged(x: Tensor) -> Tensor:
    """x as if it had been rounded another way. All later rounding then falls differently too.

    A GPU may round float32 to TF32 inside a convolution or a product, which would erase any smaller change.
    """
    jitter = torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return (x.cpu().double() * (1 + jitter * max(torch.finfo(x.dtype).eps, TF32_EPS) / 4)).to(x)


def _distance(result: Tensor, expected: Tensor) -> float:
    """Infinite for another shape, for NaN, and where all that is expected is zero."""
    if result.shape != expected.shape:
        return math.inf
    result, expected = result.cpu().double(), expected.cpu().double()
    return float(((result - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf))


# Of unequal length. The first has text that Wan's cleaning changes, and the last is guidance's empty prompt.
PROMPTS = ("A  rabbit crawls out of its burrow,\nstretches &amp; hops past a café. 一只兔子在山坡上。", "It rains.", "")
TABLE_NAMES = ("encoder.embed_tokens.weight", "shared.weight")
PIXEL_FLOOR = 1e-3  # rounding to 8 bits turns a tiny difference into a whole level, in a few pixels


class PartLoader(NamedTuple):
    model: ModelFolder
    device: torch.device
    dtype: torch.dtype

    def load(self, pipeline: type[WanPipeline], *parts: str, **settings: Any) -> Any:
        """A pipeline with these parts alone, each in the precision that the commands give it."""
        gc.collect()  # a pipeline holds cycles, so the previous one may still be in memory
        torch.cuda.empty_cache()
        absent = {part: None for part in COMPONENTS if part in self.model.config("") and part not in parts}
        dtype = {"default": self.dtype, "vae": torch.float32}
        path = str(self.model.fetch(parts))
        pipe = pipeline.from_pretrained(path, dtype=dtype, use_safetensors=True, **absent, **settings)
        pipe.set_progress_bar_config(disable=True)
        return pipe.to(self.device)


@torch.no_grad()
def compare_with_stock(model: ModelFolder, device: torch.device, dtype: torch.dtype) -> Iterator[StockCheck]:
    """Each part gets the inputs that stock computed, so that a fault in one part fails only that part's row."""
    loader, words = PartLoader(model, device, dtype), known_words(model.small_tokenizer())
    prompts = list(PROMPTS) if words is None else [" ".join(islice(cycle(words), count)) for count in (9, 2, 0)]
    text, text_again = _stock_text(loader, prompts)
    yield from _check_text(loader, prompts, text, text_again)
    for part in ("transformer", "transformer_2"):
        if (model.path / part).is_dir() and is_diffusers_layout(model.path / part):  # or stock cannot run it
            yield _check_step(loader, part, text)
    yield from _check_vae(loader)


def _stock_text(loader: PartLoader, prompts: list[str]) -> tuple[Tensor, Tensor]:
    pipe = loader.load(WanPipeline, "tokenizer", "text_encoder")
    length = loader.model.info.sampling.max_sequence_length
    encode = partial(pipe.encode_prompt, prompts, do_classifier_free_guidance=False, max_sequence_length=length)
    text = encode()[0]
    with pipe.text_encoder.encoder.embed_tokens.register_forward_hook(lambda _, __, rows: nudged(rows)):
        return text, encode()[0]


def _check_text(loader: PartLoader, prompts: list[str], stock: Tensor, stock_again: Tensor) -> Iterator[StockCheck]:
    pipe, length = loader.load(MEVWanPipeline, "tokenizer", "text_encoder"), stock.shape[1]
    # Against the file, since a loader that leaves this table at zero does so for stock too.
    tokens = sorted(set().union(*pipe.tokenizer(prompts).input_ids))
    table = pipe.text_encoder.encoder.embed_tokens.weight
    yield judge("text encoder's token table", table[tokens], _stored_rows(loader.model, tokens).to(table.dtype))
    yield judge("text embeddings", pad_texts(pipe.encode_texts(prompts, length), length), stock, stock_again)


def _stored_rows(model: ModelFolder, tokens: list[int]) -> Tensor:
    folder = model.path / "text_encoder"
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
    for name in TABLE_NAMES:
        if name in files or not files:
            with open_tensors(folder / files.get(name, "model.safetensors")) as file:
                if name in file.keys():  # noqa: SIM118 (safetensors' file is not a mapping)
                    return torch.cat([file.get_slice(name)[token : token + 1] for token in tokens])
    return torch.empty(0)


def _check_step(loader: PartLoader, part: str, text: Tensor) -> StockCheck:
    """The change that one step makes, on three latent frames of 6×8 tokens. Guidance would multiply the noise."""
    grid, config = loader.model.info.grid, loader.model.config(part)
    text = text[:1] if is_vace(config) else text  # diffusers' VACE takes no batch
    shape = len(text), config["in_channels"], 3, 6 * config["patch_size"][1], 8 * config["patch_size"][2]
    start = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(loader.device, loader.dtype)
    size = {"num_frames": 2 * grid.frame_stride + 1, "height": 6 * grid.height_step, "width": 8 * grid.width_step}
    options = size | {"num_inference_steps": 1, "guidance_scale": 1.0, "output_type": "latent"}

    def steps(pipeline: type[WanPipeline], *inputs: tuple[Tensor, Tensor]) -> list[Tensor]:
        # Wan2.2's second transformer takes the timesteps below the boundary, so all of them here.
        pipe = loader.load(
            pipeline, part, *["vae"] * is_vace(config), boundary_ratio=None if part == "transformer" else 2.0
        )
        return [pipe(prompt_embeds=text, latents=x.float(), **options).frames - x for x, text in inputs]

    baseline: Any = WanVACEPipeline if is_vace(config) else WanPipeline
    stock, stock_again = steps(baseline, (start, text), (nudged(start), nudged(text)))
    return judge(f"one step of the {part}", steps(MEVWanPipeline, (start, text))[0], stock, stock_again)


def _check_vae(loader: PartLoader) -> Iterator[StockCheck]:
    """On a clip that takes two pieces to decode. Of stock's pipelines, video-to-video is the one that encodes."""
    vae, grid = loader.load(WanPipeline, "vae").vae, loader.model.info.grid
    stock = WanVideoToVideoPipeline(None, None, None, vae, FlowMatchEulerDiscreteScheduler())
    stock.vae_scale_factor_spatial = vae.config.scale_factor_spatial  # it would overlook Wan2.2's patches
    stock.scheduler.set_timesteps(sigmas=[0.0], device=loader.device)  # so that it adds no noise
    height, width = 2 * grid.height_step, 3 * grid.width_step
    time, y, x, colour = np.indices(((PIECE + 1) * grid.frame_stride + 1, height, width, 3))
    frames = (127 + 70 * np.sin((x + time) / 5 + colour) * np.cos(y / 7)).astype(np.uint8)[None]

    pixels = stock.video_processor.preprocess_video(frames / 255).float()
    layout = 1, vae.config.z_dim, height, width, torch.float32, loader.device
    latents, latents_again = (
        stock.prepare_latents(video, *layout, timestep=stock.scheduler.timesteps) for video in (pixels, nudged(pixels))
    )
    yield judge("VAE's normalised latents", encode_frames(vae, frames), latents, latents_again)

    mode = vae.encode(pixels.to(loader.device)).latent_dist.mode()
    expected, expected_again = (
        torch.from_numpy(stock.video_processor.postprocess_video(vae.decode(z).sample) * 255).round()
        for z in (mode, nudged(mode))
    )
    pieces = torch.from_numpy(to_frames(torch.cat(list(WanDecoder(vae, dtype=vae.dtype).pieces(latents)), 2)))
    yield judge("decoding in pieces", pieces, expected, expected_again, PIXEL_FLOOR)
    if decoding_dtype(vae, latents) != vae.dtype:
        allowed = 255 * 10 ** (-LEAST_PSNR / 20) / float(expected.square().mean().sqrt())  # that PSNR, as a distance
        rounded = torch.from_numpy(decode_latents(vae, latents))
        yield StockCheck("decoding in float16", _distance(rounded, expected), None, allowed)
