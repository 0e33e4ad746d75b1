"""A model's purification and triage, in one question for each video."""

from typing import Literal

from pydantic import BaseModel, Field

from mev_wan.annotation.segmenting.prompts import RULE

FPS = 2
PROMPT = (
    f"This video is a candidate for a dataset of single takes that show several events. {RULE} Answer in JSON. "
    '"seen" says in one sentence what the video shows. "sensitive" is true if it shows nudity, sexual acts, violence, '
    'gore, hate symbols or readable personal data, and otherwise false. "status" is "unusable" for slides, screen '
    "recordings, split screens, a picture mostly covered by text, or a video in which nothing happens; otherwise it is "
    '"single" for one event and "multiple" for more.'
)


class Triage(BaseModel):
    seen: str = Field(max_length=300)
    sensitive: bool
    status: Literal["single", "multiple", "unusable"]
