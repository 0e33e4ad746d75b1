"""The videos that the protocol asks a model for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mev_wan.evaluation.matching import Sidecar
from mev_wan.evaluation.prompts import Prompt
from mev_wan.generation.plan import Planner, VideoJob
from mev_wan.generation.record import SEEN_IN_TRAINING


def plan_videos(planner: Planner, prompts: Iterable[tuple[Prompt, int]], out: Path, **options: Any) -> list[VideoJob]:
    """A job for each prompt and seed, under its official name and with the official keys in its sidecar.

    All have one length: the model's, unless `options` (those of `Planner.job`) give `num_frames`.
    """
    options = {"num_frames": planner.defaults.num_frames} | options
    seconds = max(options["num_frames"], 1) / planner.defaults.fps
    jobs = []
    for prompt, seed in prompts:
        identity = prompt.record.identity(seed)
        extra = Sidecar.of(identity).model_dump(exclude={"seed"})  # every sidecar has a seed
        if planner.adapter and planner.adapter.was_trained_on(*prompt.sources):
            extra[SEEN_IN_TRAINING] = True
        target, place = out / f"{identity.stem}.mp4", f"record {prompt.record.id}"
        jobs.append(planner.job(prompt.timeline(seconds), target, place, seed, extra=extra, **options))
    return jobs
