"""Many timelines to frames, in batches whose size changes no video."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mev_wan.errors import DivergenceError
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.progress import track

BATCH_PIXELS = 2**21  # many toy videos, or one real one


def generate(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating"
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's index and its uint8 [T,H,W,3] frames."""
    batches = _batches(requests)
    pipe.set_progress_bar_config(desc="Denoising", leave=False)
    for settings, indices in track(batches, title):
        batch = [requests[index] for index in indices]
        videos = pipe(
            [request.timeline for request in batch],
            [request.negative_prompt for request in batch],
            generator=[torch.Generator().manual_seed(request.seed) for request in batch],
            output_type="pt",
            **settings.model_dump(exclude={"fps"}),
        ).frames
        if not videos.isfinite().all():
            raise DivergenceError("sampling gave values that are not finite; try a lower guidance scale")
        yield from zip(indices, (videos * 255).round().byte().permute(0, 1, 3, 4, 2).cpu().numpy(), strict=True)


def _batches(requests: Sequence[Request]) -> list[tuple[Sampling, list[int]]]:
    alike: dict[Sampling, list[int]] = {}
    for index, request in enumerate(requests):
        alike.setdefault(request.settings, []).append(index)
    batches = []
    for settings, indices in alike.items():
        size = max(1, BATCH_PIXELS // settings.pixels)
        batches += [(settings, indices[first : first + size]) for first in range(0, len(indices), size)]
    return batches
