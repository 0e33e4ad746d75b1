"""Running checked jobs: make the videos in batches, and write each one with its record."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from mev_wan.generation.load import load_setup
from mev_wan.generation.memory import explaining_out_of_memory
from mev_wan.generation.options import Runtime, Setup
from mev_wan.generation.plan import VideoJob
from mev_wan.generation.record import check_writable, claimed, write_outputs
from mev_wan.models.request import Request, plan_request
from mev_wan.models.wan.denoising import CallOptions
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.videos import Videos
from mev_wan.progress import Progress, track
from mev_wan.timeline import Timeline

BATCH_PIXELS = 2**21  # many toy videos, or one real one
MAX_BATCH = 64


def make_videos(
    jobs: Sequence[VideoJob], runtime: Runtime, loaded: MEVWanPipeline | None, progress: Callable[[Progress], object]
) -> None:
    """Make and write each job's video. Without a `loaded` pipeline, the model is loaded once for each setup."""
    check_writable({job.target.parent for job in jobs})
    groups: dict[Setup, list[VideoJob]] = {}
    for job in jobs:
        groups.setdefault(job.setup, []).append(job)
    done, total = 0, sum(job.request.steps for job in jobs)

    def step_done() -> None:
        nonlocal done
        progress(Progress("denoising", done := done + len(batch), total))

    for number, (setup, group) in enumerate(groups.items()):
        pipe, largest = loaded, max(group, key=lambda job: job.request.denoised.pixels)
        with explaining_out_of_memory(largest.request.denoised):
            if pipe is None:
                if number:
                    gc.collect()  # the last pipeline holds cycles, and must leave before this one loads
                progress(Progress("loading", done, total))
                pipe = load_setup(setup, runtime, largest)
            for indices in batches([job.request for job in group], MAX_BATCH if runtime.batch else 1):
                batch = [group[index] for index in indices]
                for job in _make_batch(pipe, batch, runtime, step_done):
                    progress(Progress("written", done, total, job.target, _summary(job)))


def _make_batch(
    pipe: MEVWanPipeline, batch: Sequence[VideoJob], runtime: Runtime, step_done: Callable[[], None]
) -> Sequence[VideoJob]:
    """Returns the jobs that this rank has written: of ranks that make a video together, the first writes it."""
    own = [] if runtime.context_parallel and torch.distributed.get_rank() else batch
    with ExitStack() as stack:
        for job in own:
            stack.enter_context(claimed(job))
        requests, seeds = [job.request for job in batch], [job.seed for job in batch]
        videos = _videos(pipe, requests, seeds, labels=[job.place for job in batch], step_done=step_done)
        if not own and batch[0].request.pieces:
            videos.latents()  # the other ranks need this one's share of each pass
        for job, pieces, cut in zip(own, videos.each() if own else (), videos.cut_short, strict=False):
            write_outputs(job, pieces, lambda: videos.method, cut)
    return own


def _summary(job: VideoJob) -> str:
    sampling = job.request.settings.sampling
    size = f"{sampling.num_frames} frames of {sampling.height}×{sampling.width} at {sampling.fps:g} a second"
    steps = f"steps {sampling.num_inference_steps}" + (f" ({sampling.sampler})" if sampling.sampler else "")
    shift = "" if sampling.timesteps else f", shift {sampling.shift:g}"
    return f"seed {job.seed}, {size}, {steps}, guidance {sampling.guidance_scale:g}{shift}, adapter {job.setup.adapter}"


def _videos(pipe: MEVWanPipeline, requests: Sequence[Request], seeds: Sequence[int], **options: Any) -> Videos:
    together = requests[0]._replace(prompts=tuple(request.prompts[0] for request in requests))
    return Videos(pipe, together, CallOptions([torch.Generator().manual_seed(seed) for seed in seeds]), **options)


def sample_frames(
    pipe: MEVWanPipeline, asked: Sequence[tuple[Timeline, Mapping[str, Any]]], title: str = "Generating"
) -> Iterator[tuple[int, np.ndarray]]:
    """For timelines, each with its `seed` and other options, the index and the uint8 [T,H,W,3] frames of each."""
    requests = [plan_request(pipe.info, [timeline], options) for timeline, options in asked]
    for indices in track(batches(requests), title):
        videos = _videos(pipe, [requests[index] for index in indices], [asked[index][1]["seed"] for index in indices])
        yield from ((index, np.concatenate(list(video))) for index, video in zip(indices, videos.each(), strict=True))


def batches(requests: Sequence[Request], most: int = MAX_BATCH) -> list[list[int]]:
    """The indices of the requests that can be denoised together."""
    alike: dict[object, list[int]] = {}
    for index, request in enumerate(requests):
        has_inputs = request.given.supplied or request.pictures or request.references or request.loras
        alike.setdefault(id(request) if has_inputs else request.settings, []).append(index)  # tries share a request
    found = []
    for indices in alike.values():
        size = min(most, max(1, BATCH_PIXELS // requests[indices[0]].settings.sampling.pixels))
        found += [indices[first : first + size] for first in range(0, len(indices), size)]
    return found
