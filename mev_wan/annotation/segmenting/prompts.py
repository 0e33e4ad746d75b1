"""What a vision-language model is asked in order to find events, and the answers that it is trained to give.

Three targets: `status` says only whether there is one event or several, `timestamps` adds their spans, and
`explanation` adds what happens in each.
"""

from typing import Literal

from pydantic import BaseModel

from mev_wan.data.annotations.takes import UNCAPTIONED, Take
from mev_wan.errors import InputError

FPS = 8

Target = Literal["status", "timestamps", "explanation"]
Status = Literal["single", "multiple"]

RULE = (
    "An event is one action, done with one intent on one object. A new event starts when the intent or the object "
    "changes. A camera change that shows something new may also start one; shake or slight reframing does not. "
    "Repeating or continuing an action does not start a new event."
)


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


def segment_answer(take: Take, target: Target, start: float = 0.0, end: float | None = None) -> StatusAnswer:
    """The right answer for the take, or for its stretch from `start` to `end`. Captions serve as explanations."""
    end = take.timeline.duration if end is None else end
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
