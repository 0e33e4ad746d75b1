"""From checked jobs to videos on disk, each with its record and subtitles."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mev_wan.models.generation import MAX_BATCH, batches, decode, denoise
from mev_wan.models.jobs import Job
from mev_wan.models.latents import decode_within_memory
from mev_wan.models.loading import load_setup
from mev_wan.models.memory import plain_out_of_memory
from mev_wan.models.setup import Runtime, Setup
from mev_wan.models.sidecar import Sidecar, check_writable, claimed, write_outputs
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.progress import track


def produce(jobs: Sequence[Job], runtime: Runtime | None = None) -> Iterator[Path]:
    """Yield each video once it is written. The model loads once for each setup."""
    runtime = runtime or Runtime()
    check_writable({job.target.parent for job in jobs})
    groups: dict[Setup, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.setup, []).append(job)
    for number, (setup, group) in enumerate(groups.items()):
        if number:
            gc.collect()  # the last pipeline holds cycles, and must leave before this one loads
        largest = max(group, key=lambda job: job.request.settings.pixels)
        with plain_out_of_memory(largest.request.settings):
            yield from _produce(load_setup(setup, runtime, largest), group, runtime)


def _produce(pipe: MEVWanPipeline, jobs: Sequence[Job], runtime: Runtime) -> Iterator[Path]:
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


def _write(pipe: MEVWanPipeline, jobs: Sequence[Job], output: Any) -> None:
    def attempt(vae: Any) -> None:
        for job, video in zip(jobs, decode(vae, output), strict=True):
            write_outputs(job, video.pieces, Sidecar.of(job, video.method, video.cut_short))

    decode_within_memory(pipe.vae, attempt)
