"""The segmenter that asks a vision-language model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mev_wan.annotation.marks import Span
from mev_wan.annotation.segmenting.boundaries import boundaries, overlapping_chunks, stitch, temporal_iou
from mev_wan.annotation.segmenting.prompts import FPS, SCHEMAS, ExplainedSpan, Target, segment_prompt
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.timeline.events import MAX_EVENTS
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel

SHORTEST_WINDOW, LONGEST_WINDOW = 6.0, 30.0  # seconds
SHORTEST_EVENT = 2 / FPS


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
        explained: dict[Span, str] = {}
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
