"""The judge's own questions as rows of a sheet, and the key that says whose video each one is about."""

from collections.abc import Iterator
from itertools import combinations
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mev_wan.evaluation.protocol.prompts import Asked
from mev_wan.evaluation.protocol.scoring import Judgement
from mev_wan.evaluation.results.read import VideoResult

KINDS = {"happens": "eea", "order": "eoa", "timing": "tga", "transition": "btc"}  # a unit's first word, and its score


class RatedVideo(BaseModel):
    method: str
    prompt_key: str
    story: str
    seed: int
    judge: dict[str, float]  # by unit; 1 for yes and 0 for no, or a rating from 1 to 5
    video_hash: str | None = None
    asked: Asked = Asked()


class Key(BaseModel):
    format_version: Literal[1] = 1
    videos: dict[str, RatedVideo]  # by the name that raters see

    def items(self) -> dict[str, "Item"]:
        """By the id in the sheet."""
        return {f"{name}-{unit}": Item(name, unit) for name, video in self.videos.items() for unit in video.judge}


class Item(NamedTuple):
    video: str
    unit: str  # such as order-1-3

    @property
    def metric(self) -> str:
        return KINDS.get(self.unit.partition("-")[0], "")


def questions(result: VideoResult, seconds: float) -> Iterator[tuple[str, str]]:
    """Each question's id and text. Our own words are ASCII, so they survive any encoding of the sheet."""
    captions = {number: f"[{' '.join(event.caption.split())}]" for number, event in enumerate(result.events, 1)}
    for n, event in enumerate(result.events, 1):
        span = f"{event.start * seconds:.1f} s to {event.end * seconds:.1f} s"
        yield f"happens-{n}", f"Yes or no: does this visibly happen, at any time? {captions[n]}"
        yield f"timing-{n}", f"Yes or no: from {span}, does the video mainly show this? {captions[n]}"
    for i, j in combinations(captions, 2):
        yield f"order-{i}-{j}", f"Yes or no: do both happen, in this order? {captions[i]} then {captions[j]}"
    for n in list(captions)[:-1]:
        scale = "1 (broken or unrelated) to 5 (smooth and logical)"
        yield f"transition-{n}", f"{scale}: how does it go from {captions[n]} to {captions[n + 1]}?"


def answers_of(judged: Judgement) -> dict[str, float]:
    return (
        {f"happens-{n}": float(verdict.ok) for n, verdict in enumerate(judged.executed, 1)}
        | {f"timing-{n}": float(verdict.ok) for n, verdict in enumerate(judged.grounded, 1)}
        | {f"order-{i}-{j}": float(verdict.ok) for (i, j), verdict in judged.pairs.items()}
        | {f"transition-{n}": rating.score for n, rating in enumerate(judged.boundaries, 1)}
    )
