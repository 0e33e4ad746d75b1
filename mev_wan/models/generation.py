"""Many timelines to frames, in batches whose size changes no video."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mev_wan.models.latents import decode_in_pieces
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.progress import track

BATCH_PIXELS = 2**21  # many toy videos, or one real one


class Video(NamedTuple):
    pieces: Iterator[np.ndarray]  # uint8 [t,H,W,3]; take them all before asking for the next video
    method: dict[str, Any]


def stream(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, Video]]:
    """Each request's index and its video, which is decoded as it is read. `options` go to the pipeline."""
    pipe.set_progress_bar_config(desc="Denoising", leave=False)
    for settings, indices in track(_batches(requests), title):
        batch = [requests[index] for index in indices]
        output = pipe(
            [request.timeline for request in batch],
            [request.negative_prompt for request in batch],
            generator=[torch.Generator().manual_seed(request.seed) for request in batch],
            output_type="latent",
            **settings.model_dump(exclude={"fps"}) | options,
        )
        pieces = decode_in_pieces(pipe.vae, output.frames)
        if len(batch) == 1:
            yield indices[0], Video((piece[0] for piece in pieces), output.method)
        else:
            for index, frames in zip(indices, np.concatenate(list(pieces), 1), strict=True):
                yield index, Video(iter([frames]), output.method)
        pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card


def generate(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's index and all its uint8 [T,H,W,3] frames."""
    for index, video in stream(pipe, requests, title, **options):
        yield index, np.concatenate(list(video.pieces))


def _batches(requests: Sequence[Request]) -> list[tuple[Sampling, list[int]]]:
    alike: dict[Sampling, list[int]] = {}
    for index, request in enumerate(requests):
        alike.setdefault(request.settings, []).append(index)
    batches = []
    for settings, indices in alike.items():
        size = max(1, BATCH_PIXELS // settings.pixels)
        batches += [(settings, indices[first : first + size]) for first in range(0, len(indices), size)]
    return batches
