"""What a vision-language model is asked, what comes back, and the base class of all models."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from mev_wan.data.video.media import Media, find_media
from mev_wan.errors import InputError, describe
from mev_wan.timeline.frames import check_positive

Reason = Literal["blocked", "truncated", "timeout", "malformed", "unreadable", "service"]
_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    """About the stretch of `video` from `start` to `end`. The times that the model sees count from `start`."""

    prompt: str
    schema: type[BaseModel]
    video: Path | Media
    fps: float
    start: float = 0.0
    end: float | None = None
    context: Mapping[str, Any] = field(default_factory=dict)  # JSON for a model that cannot read the prompt; never sent

    def __post_init__(self) -> None:
        check_positive(fps=self.fps)
        if not 0 <= self.start < (math.inf if self.end is None else self.end):
            raise InputError(f"{self.video}: {self.start} s to {self.end} s is not a stretch of a video")

    @property
    def media(self) -> Media:
        return self.video if isinstance(self.video, Media) else find_media(self.video)


@dataclass(frozen=True)
class Answer:
    value: Any  # an instance of the question's schema
    text: str  # the JSON that `value` was read from, which is what gets saved
    model_version: str
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """No answer came. That says nothing about the video."""

    reason: Reason
    detail: str = ""
    transient: bool = False  # whether the same call may work later
    retry_after: float | None = None  # seconds, where the service named a wait

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


Outcome = Answer | Failure


def parse_answer(question: Question, text: str, model_version: str, sampling: Mapping[str, Any]) -> Outcome:
    """Servers that ignore the schema often fence their JSON as Markdown, so a fence is allowed."""
    try:
        value = question.schema.model_validate_json(_FENCE.sub("", text.strip()))
    except ValidationError as error:
        return Failure("malformed", describe(error), transient=True)
    return Answer(value, text, model_version, sampling)


class VisionLanguageModel(ABC):
    """The base class. A key is read, and weights are loaded, only when they are first needed."""

    name: str
    concurrent = True  # whether several threads may call `ask` at once
    reads_context = True  # whether `Question.context` can change an answer

    def settings(self) -> dict[str, Any]:
        """Whatever else affects an answer, besides `name` and the question. A change discards the saved answers."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if a key, a library or a folder is missing. Quick, and calls no service."""

    @abstractmethod
    def ask(self, question: Question) -> Outcome:
        """One attempt. An error that every question would hit, such as a bad key, raises `InputError`."""
