"""MEV-Eval on toy videos, which have timelines and no records."""

from collections.abc import Sequence
from pathlib import Path

from mev_wan.data import Take
from mev_wan.evaluation.judging.judge import Job, judge_videos
from mev_wan.evaluation.protocol.prompts import place_events
from mev_wan.evaluation.protocol.records import record_of
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.timeline import Timeline
from mev_wan.toy.pixel_judge import PixelJudge
from mev_wan.vlm import VisionLanguageModel


def judge_toy_videos(
    videos: Sequence[Path], timelines: Sequence[Timeline], out: Path, judge: VisionLanguageModel | None = None
) -> list[VideoResult]:
    """By default with the pixel judge. Timeline i is one prompt for every method. Replaces the results in `out`."""
    takes = [Take(f"toy-{index:05d}", timeline) for index, timeline in enumerate(timelines)]
    prompts = place_events(map(record_of, takes), takes)
    jobs = [Job(video, prompt, seed=0) for video, prompt in zip(videos, prompts, strict=True)]
    return judge_videos(jobs, judge or PixelJudge(), out, overwrite=True)
