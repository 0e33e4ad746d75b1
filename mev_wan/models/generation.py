"""Many timelines to frames, in batches whose size changes no video."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan

from mev_wan.models.latents import decode_in_pieces
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.models.wan_text import CutShort
from mev_wan.progress import track

BATCH_PIXELS = 2**21  # many toy videos, or one real one
MAX_BATCH = 64


class Video(NamedTuple):
    pieces: Iterator[np.ndarray]  # uint8 [t,H,W,3], decoded as they are read
    method: dict[str, Any]
    cut_short: list[CutShort]


def stream(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, Video]]:
    """Each request's index and its video. Read one before asking for the next. `options` go to the pipeline."""
    for indices in track(batches(requests), title):
        output = denoise(pipe, [requests[index] for index in indices], **options)
        yield from zip(indices, decode(pipe.vae, output), strict=True)
        pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card


def denoise(pipe: MEVWanPipeline, batch: Sequence[Request], **options: Any) -> Any:
    """The pipeline's output, as latents, for requests that share their settings."""
    pipe.set_progress_bar_config(desc="Denoising", leave=False)
    settings = batch[0].settings
    options = settings.stock_options | {"shift": settings.shift, "sampler": settings.sampler} | options
    return pipe(
        [request.timeline for request in batch],
        settings.negative_prompt,
        generator=[torch.Generator().manual_seed(request.seed) for request in batch],
        output_type="latent",
        **options,
    )


def decode(vae: AutoencoderKLWan, output: Any) -> list[Video]:
    """A single video is decoded as it is read, and a batch of small ones at once."""
    pieces, count = decode_in_pieces(vae, output.frames), len(output.frames)
    each = [(piece[0] for piece in pieces)] if count == 1 else [iter([x]) for x in np.concatenate(list(pieces), 1)]
    method = output.method | {"vae_tiling": vae.use_tiling}
    return [Video(frames, method, cut) for frames, cut in zip(each, output.cut_short or [[]] * count, strict=True)]


def generate(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's index and all its uint8 [T,H,W,3] frames."""
    for index, video in stream(pipe, requests, title, **options):
        yield index, np.concatenate(list(video.pieces))


def batches(requests: Sequence[Request], most: int = MAX_BATCH) -> list[list[int]]:
    """The indices of the requests that can be denoised together."""
    alike: dict[Sampling, list[int]] = {}
    for index, request in enumerate(requests):
        alike.setdefault(request.settings, []).append(index)
    found = []
    for settings, indices in alike.items():
        size = min(most, max(1, BATCH_PIXELS // settings.pixels))
        found += [indices[first : first + size] for first in range(0, len(indices), size)]
    return found
