"""Running checked jobs: denoise them in batches, decode, and write each video with its record."""

import gc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mev_wan.generation.load import load_setup
from mev_wan.generation.memory import plain_out_of_memory
from mev_wan.generation.plan import Runtime, Setup, VideoJob
from mev_wan.generation.record import check_writable, claimed, write_outputs
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.vae import choose_decoder
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.progress import track

BATCH_PIXELS = 2**21  # many toy videos, or one real one
MAX_BATCH = 64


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
        largest = max(group, key=lambda job: job.workload.pixels)
        with plain_out_of_memory(largest.workload):
            yield from _make_with(load_setup(setup, runtime, largest), group, runtime)


def _make_with(pipe: MEVWanPipeline, jobs: Sequence[VideoJob], runtime: Runtime) -> Iterator[Path]:
    options = {"self_attention": jobs[0].setup.self_attention, "preset": jobs[0].setup.preset}
    for indices in track(batches([job.request for job in jobs], MAX_BATCH if runtime.batch else 1), "Generating"):
        batch = [jobs[index] for index in indices]
        own = [] if runtime.context_parallel and torch.distributed.get_rank() else batch  # the first rank writes
        with ExitStack() as stack:
            for job in own:
                stack.enter_context(claimed(job))
            output = denoise(pipe, [job.request for job in batch], labels=[job.place for job in batch], **options)
            if own:
                _write(pipe, own, output)
        pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card
        yield from (job.target for job in own)


def _write(pipe: MEVWanPipeline, jobs: Sequence[VideoJob], output: Any) -> None:
    decoder = choose_decoder(pipe.vae)
    for job, pieces, cut in zip(jobs, output.pieces(decoder), output.cut_short or [[]] * len(jobs), strict=True):
        with ThreadPoolExecutor(1) as thread:
            write_outputs(job, one_ahead(pieces, thread), lambda: output.method | decoder.describe(), cut)


def one_ahead(pieces: Iterator[np.ndarray], decoder: ThreadPoolExecutor) -> Iterator[np.ndarray]:
    """Decode the next piece while this one is being written."""
    coming = decoder.submit(next, pieces, None)
    while (piece := coming.result()) is not None:
        coming = decoder.submit(next, pieces, None)
        yield piece


def denoise(pipe: MEVWanPipeline, batch: Sequence[Request], **options: Any) -> Any:
    """The pipeline's output, as latents, for requests that share their settings."""
    pipe.set_progress_bar_config(desc="Denoising", leave=False)
    _, settings, _, given = batch[0]
    options |= given._asdict() if given else {}
    return pipe(
        [request.timeline for request in batch],
        generator=[torch.Generator().manual_seed(request.seed) for request in batch],
        sampling=settings,
        num_frames=settings.num_frames,
        output_type="latent",
        **options,
    )


def sample_frames(
    pipe: MEVWanPipeline, requests: Sequence[Request], title: str = "Generating", **options: Any
) -> Iterator[tuple[int, np.ndarray]]:
    """Each request's index and its uint8 [T,H,W,3] frames, with no files. `options` go to the pipeline."""
    for indices in track(batches(requests), title):
        videos = denoise(pipe, [requests[index] for index in indices], **options).pieces(choose_decoder(pipe.vae))
        yield from ((index, np.concatenate(list(video))) for index, video in zip(indices, videos, strict=True))
        pipe.maybe_free_model_hooks()


def batches(requests: Sequence[Request], most: int = MAX_BATCH) -> list[list[int]]:
    """The indices of the requests that can be denoised together."""
    alike: dict[Sampling, list[int]] = {}
    found = []
    for index, request in enumerate(requests):
        if request.given is None:
            alike.setdefault(request.settings, []).append(index)
        else:
            found.append([index])
    for settings, indices in alike.items():
        size = min(most, max(1, BATCH_PIXELS // settings.pixels))
        found += [indices[first : first + size] for first in range(0, len(indices), size)]
    return found
