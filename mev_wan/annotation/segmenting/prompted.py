"""The segmenter that asks a vision-language model: what it asks, and the answers that a model is trained to give.

Three targets: `status` says only whether there is one event or several, `timestamps` adds their spans, and
`explanation` adds what happens in each.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel

from mev_wan.annotation.segmenting.boundaries import boundaries, overlapping_chunks, stitch, temporal_iou
from mev_wan.data.annotations.takes import UNCAPTIONED, Take
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.timeline.events import MAX_EVENTS
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel

FPS = 8

Target = Literal["status", "timestamps", "explanation"]
Status = Literal["single", "multiple"]

RULE = (
    "An event is one action, done with one intent on one object. A new event starts when the intent or the object "
    "changes. A camera change that shows something new may also start one; shake or slight reframing does not. "
    "Repeating or continuing an action does not start a new event."
)
SHORTEST_WINDOW, LONGEST_WINDOW = 6.0, 30.0  # seconds
SHORTEST_EVENT = 2 / FPS


class Span(BaseModel, allow_inf_nan=False):
    start: float
    end: float


class ExplainedSpan(Span):
    explanation: str


class StatusAnswer(BaseModel):
    status: Status


class TimestampsAnswer(StatusAnswer):
    events: list[Span]


class ExplanationAnswer(StatusAnswer):
    events: list[ExplainedSpan]


SCHEMAS: dict[Target, type[StatusAnswer]] = {
    "status": StatusAnswer,
    "timestamps": TimestampsAnswer,
    "explanation": ExplanationAnswer,
}
_SPANS = (
    ' Under "events", list the events in order and back to back, each with its "start" and "end" in seconds from the '
    "clip's first frame"
)
_ASKS: dict[Target, str] = {
    "status": "",
    "timestamps": f"{_SPANS}.",
    "explanation": f'{_SPANS}, and an "explanation": one sentence on who does what to which object.',
}


def segment_prompt(target: Target, seconds: float) -> str:
    """For a clip of this length, whose first frame is at 0."""
    status = 'Answer in JSON. "status" is "single" if the clip shows one event, and "multiple" if it shows more.'
    return f"This clip lasts {seconds:.2f} seconds. {RULE} {status}{_ASKS[target]}"


def segment_answer(take: Take, target: Target, start: float, end: float) -> StatusAnswer:
    """The right answer for the take's stretch from `start` to `end`. Captions serve as explanations."""
    spans = [(max(event.start, start), min(event.end, end), event.caption) for event in take.timeline.events]
    events = [
        {"start": round(first - start, 2), "end": round(last - start, 2), "explanation": caption}
        for first, last, caption in spans
        if round(last - start, 2) > round(first - start, 2)
    ]
    if not events:
        raise InputError(f"has no event between {start:g} s and {end:g} s")
    if target == "explanation" and any(event["explanation"] == UNCAPTIONED for event in events):
        raise InputError("an event has no caption yet, which the explanation target needs")
    return SCHEMAS[target].model_validate({"status": "multiple" if events[1:] else "single", "events": events})


class PromptedSegmenter:
    """The default `window` is what the model's frame budget holds at 8 frames a second, from 6 to 30 seconds."""

    def __init__(self, model: VisionLanguageModel, target: Target = "timestamps", window: float | None = None) -> None:
        if target == "status":
            raise InputError("the status target gives no times; use timestamps or explanation")
        if window is not None and not 2 <= window < float("inf"):
            raise InputError(f"a window must last 2 seconds or more, not {window}")
        self.model, self.name, self._target = model, model.name, target
        budget = model.settings().get("max_frames", LONGEST_WINDOW * FPS)
        self.window = window or min(max(budget / FPS, SHORTEST_WINDOW), LONGEST_WINDOW)
        self.fps = min(FPS, budget / self.window)  # at which the model sees a whole window

    def settings(self) -> dict[str, Any]:
        return {"model": self.model.settings(), "prompt": segment_prompt(self._target, self.window)}

    def questions(self, media: Media, seconds: float) -> list[Question]:
        return [
            Question(segment_prompt(self._target, end - start), SCHEMAS[self._target], media, FPS, start, end)
            for start, end in overlapping_chunks(seconds, self.window)
        ]

    def conclude(self, seconds: float, outcomes: Sequence[Answer | Failure]) -> tuple[list[float], list[str | None]]:
        """The boundaries, and each event's explanation. Models give loose times, so events are put back to back."""
        spans, found = overlapping_chunks(seconds, self.window), []
        explained: dict[tuple[float, float], str] = {}
        for (start, end), outcome in zip(spans, outcomes, strict=True):
            if isinstance(outcome, Failure):
                raise InputError(f"no answer for {start:g} s to {end:g} s ({outcome})")
            events = {
                (max(start + event.start, start), min(start + event.end, end)): event
                for event in outcome.value.events[:MAX_EVENTS]
            }
            events = {span: event for span, event in events.items() if span[0] < span[1]}
            if not events and outcome.value.status == "multiple":
                raise InputError(f"the model sees several events from {start:g} s to {end:g} s, but times none there")
            found.append(boundaries(list(events)) if outcome.value.status == "multiple" else [])
            explained |= {span: event.explanation for span, event in events.items() if isinstance(event, ExplainedSpan)}
        edges = [0.0]
        for time in stitch(spans, found):
            if edges[-1] + SHORTEST_EVENT <= time <= seconds - SHORTEST_EVENT:
                edges.append(round(time, 3))
        texts = list(explained.values())
        overlaps = temporal_iou(list(pairwise([*edges, seconds])), list(explained))
        return edges[1:], [texts[row.argmax()] if row.any() else None for row in overlaps]
