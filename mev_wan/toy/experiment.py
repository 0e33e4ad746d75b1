"""The steps of an experiment on the toy world, each through the library's ordinary path."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mev_wan.data import Footage, read_video, write_video
from mev_wan.generation.load import load_pipeline
from mev_wan.generation.run import sample_frames
from mev_wan.models.folder import ModelFolder
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.dataset import write_dataset
from mev_wan.toy.judge import Score, Verdict, judge, score
from mev_wan.training.cache.plan import Buckets, Plan
from mev_wan.training.cache.prepare import prepare
from mev_wan.training.recipe import RECIPES, read_recipe
from mev_wan.training.train import train


class Method(NamedTuple):
    """One way of making the videos, and how they came out."""

    title: str
    videos: list[Path]
    verdicts: list[Verdict]

    @property
    def score(self) -> Score:
        return score(self.verdicts)


def make_cache(model: ModelFolder, out: Path, takes: int, baselines: bool = False) -> Path:
    """Write toy clips under `out`, and prepare them."""
    annotations = write_dataset(out / "data", takes)
    # Only complete videos: part of one, stretched to the same length, would slow the ball.
    settings = model.info.sampling
    plan = Plan(annotations, settings, Buckets.of(settings), min_events=1, longest_only=True, baselines=baselines)
    prepare(plan, Footage(out / "data"), model, out / "cache")
    return out / "cache"


def train_on(cache: Path, out: Path, overrides: Sequence[str] = (), recipe: str = "nano") -> Path:
    """Returns the adapter's folder."""
    return train(read_recipe(RECIPES / f"{recipe}.yaml", [f"cache={cache}", f"out={out}", *overrides]))


def evaluate(
    title: str, model: ModelFolder, adapter: Path | None, timelines: list[Timeline], out: Path, flat: bool = False
) -> Method:
    """Make a video for each timeline, with the same seeds for every method, and judge the mp4 files."""
    pipe = load_pipeline(model)
    if adapter is not None:
        pipe.load_event_adapter(adapter)
    videos = [out / f"{index:03d}.mp4" for index in range(len(timelines))]
    requests = [(timeline, {"seed": seed, "flat": flat}) for seed, timeline in enumerate(timelines)]
    for index, frames in sample_frames(pipe, requests, title):
        write_video(videos[index], frames, world.FPS)
    written = (read_video(video, world.FPS) for video in videos)
    return Method(title, videos, list(map(judge, written, timelines)))
