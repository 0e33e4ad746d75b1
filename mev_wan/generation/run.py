"""Running checked jobs: denoise them in batches, decode, and write each video with its record."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan

from mev_wan.generation.load import load_setup
from mev_wan.generation.memory import plain_out_of_memory
from mev_wan.generation.plan import Runtime, Setup, VideoJob
from mev_wan.generation.record import VideoRecord, check_writable, claimed, write_outputs
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.text import CutShort
from mev_wan.models.wan.vae import decode_in_pieces, decode_within_memory
from mev_wan.progress import track

BATCH_PIXELS = 2**21  # many toy videos, or one real one
MAX_BATCH = 64


class Video(NamedTuple):
    pieces: Iterator[np.ndarray]  # uint8 [t,H,W,3], decoded as they are read
    method: dict[str, Any]
    cut_short: list[CutShort]


def make_videos(jobs: Sequence[VideoJob], runtime: Runtime | None = None) -> Iterator[Path]:
    """Yield each video once it is written. The model loads once for each setup."""
    runtime = runtime or Runtime()
    check_writable({job.target.parent for job in jobs})
    groups: dict[Setup, list[VideoJob]] = {}
    for job in jobs:
        groups.setdefault(job.setup, []).append(job)
    for number, (setup, group) in enumerate(groups.items()):
        if number:
            gc.collect()  # the last pipeline holds cycles, and must leave before this one loads
        largest = max(group, key=lambda job: job.request.settings.pixels)
        with plain_out_of_memory(largest.request.settings):
            yield from _make_with(load_setup(setup, runtime, largest), group, runtime)


def _make_with(pipe: MEVWanPipeline, jobs: Sequence[VideoJob], runtime: Runtime) -> Iterator[Path]:
    options = {"self_attention": jobs[0].setup.self_attention, "preset": jobs[0].setup.preset}
    for indices in track(batches([job.request for job in jobs], MAX_BATCH if runtime.batch else 1), "Generating"):
        batch = [jobs[index] for index in indices]
        with ExitStack() as stack:
            for job in batch:
                stack.enter_context(claimed(job))
            output = denoise(pipe, [job.request for job in batch], labels=[job.place for job in batch], **options)
            _write(pipe, batch, output)
        pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card
        yield from (job.target for job in batch)


def _write(pipe: MEVWanPipeline, jobs: Sequence[VideoJob], output: Any) -> None:
    def attempt(vae: Any) -> None:
        for job, video in zip(jobs, decode(vae, output), strict=True):
            write_outputs(job, video.pieces, VideoRecord.of(job, video.method, video.cut_short))

    decode_within_memory(pipe.vae, attempt)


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


def sample_frames(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's index and its uint8 [T,H,W,3] frames, with no files. `options` go to the pipeline."""
    for indices in track(batches(requests), title):
        videos = decode(pipe.vae, denoise(pipe, [requests[index] for index in indices], **options))
        yield from ((index, np.concatenate(list(video.pieces))) for index, video in zip(indices, videos, strict=True))
        pipe.maybe_free_model_hooks()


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
