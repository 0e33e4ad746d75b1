"""From checked jobs to videos on disk, each with its record and subtitles."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from diffusers.pipelines.wan.pipeline_wan import prompt_clean

from mev_wan.models import wan_text
from mev_wan.models.generation import stream
from mev_wan.models.jobs import Job
from mev_wan.models.loading import load_setup
from mev_wan.models.memory import check_memory, plain_out_of_memory
from mev_wan.models.setup import Runtime, Setup
from mev_wan.models.sidecar import CutShort, Sidecar, write_outputs
from mev_wan.models.wan_pipeline import MEVWanPipeline

logger = logging.getLogger(__name__)


def produce(jobs: Sequence[Job], runtime: Runtime | None = None) -> Iterator[Path]:
    """Yield each video once it is written. The model loads once for each setup."""
    runtime = runtime or Runtime()
    groups: dict[Setup, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.setup, []).append(job)
    for number, (setup, group) in enumerate(groups.items()):
        if number:
            gc.collect()  # the last pipeline holds cycles, and must leave before this one loads
        if runtime.check_memory:
            check_memory(group, runtime)
        with plain_out_of_memory(group), _no_second_report():
            yield from _produce(setup, group, runtime)


def _produce(setup: Setup, jobs: Sequence[Job], runtime: Runtime) -> Iterator[Path]:
    for folder in {job.target.parent for job in jobs}:
        folder.mkdir(parents=True, exist_ok=True)
    pipe = load_setup(setup, runtime)
    cut_short = [_report_cut_short(pipe, job) for job in jobs]
    options = {"self_attention": setup.self_attention, "preset": setup.preset}
    size = len(jobs) if runtime.batch else 1
    for first in range(0, len(jobs), size):
        title = "Generating" if runtime.batch else f"Video {first + 1} of {len(jobs)}"
        for index, video in stream(pipe, [job.request for job in jobs[first : first + size]], title, **options):
            job = jobs[first + index]
            write_outputs(job, video.pieces, Sidecar.of(job, video.method, cut_short[first + index]))
            yield job.target


@contextmanager
def _no_second_report() -> Iterator[None]:
    """The pipeline also logs each text that it cuts short, but knows neither its file nor its event."""

    def is_news(record: logging.LogRecord) -> bool:
        return "tokens of" not in record.msg

    wan_text.logger.addFilter(is_news)
    try:
        yield
    finally:
        wan_text.logger.removeFilter(is_news)


def _report_cut_short(pipe: MEVWanPipeline, job: Job) -> list[CutShort]:
    timeline, settings = job.request.timeline, job.request.settings
    texts = {"the prompt": timeline.prompt} | {f"event {n}": e.caption for n, e in enumerate(timeline.events, 1)}
    if pipe.flat:
        texts = {"the flat prompt": timeline.flat_prompt()}
    if settings.guidance_scale > 1:
        texts["the negative prompt"] = job.request.negative_prompt
    token_ids = pipe.tokenizer([prompt_clean(text) for text in texts.values()], verbose=False).input_ids
    found, limit = [], settings.max_sequence_length
    for (what, text), ids in zip(texts.items(), token_ids, strict=True):
        if len(ids) > limit:
            found.append(CutShort(what=what, tokens=len(ids), read=limit))
            message = "%s: %s (%r…) is cut short: only %d of its %d tokens are read"
            logger.warning(message, job.place, what, text[:40], limit, len(ids))
    return found
