"""A timeline is a global prompt plus events, each a caption over a half-open span of seconds, and any keyframes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from numbers import Real
from os import PathLike
from typing import Any

from mev_wan.errors import InputError, located

MAX_EVENTS = 1_000
MAX_SECONDS = 1_000_000
MAX_WEIGHT = 1_000
MAX_REFERENCES = 16

_STOPS = ".!?…。！？"
_PAUSES = ",;:，；： "


@dataclass(frozen=True, slots=True)
class Event:
    """`caption` happens from `start` up to, but not including, `end`.

    `weight` multiplies the attention to the caption: above 1 for a stronger event, below 1 for a weaker one.
    `lora` is a style for this event's frames alone, as `FILE.safetensors` or `FILE.safetensors:SCALE`.
    """

    caption: str
    start: float
    end: float
    weight: float = 1.0
    lora: str | None = None

    def __post_init__(self) -> None:
        if self.lora is not None:
            object.__setattr__(self, "lora", str(self.lora) if isinstance(self.lora, PathLike) else self.lora)
            _check_text("LoRA", self.lora)
        _check_text("caption", self.caption)
        if not self.caption.strip():
            raise InputError("the caption is empty")
        if type(self.weight) is not float or self.weight != 1:
            if isinstance(self.weight, bool) or not isinstance(self.weight, Real):
                raise InputError(f"weight must be a number, not {type(self.weight).__name__}")
            if not 1 / MAX_WEIGHT <= self.weight <= MAX_WEIGHT:  # NaN fails this too
                raise InputError(f"weight must be between {1 / MAX_WEIGHT} and {MAX_WEIGHT:,}, not {self.weight}")
            object.__setattr__(self, "weight", float(self.weight))
        if type(self.start) is type(self.end) is float and 0 <= self.start < self.end <= MAX_SECONDS:
            return  # nearly every event of a dataset
        for name in ("start", "end"):
            object.__setattr__(self, name, _seconds(name, getattr(self, name)))
        if self.end <= self.start:
            raise InputError(f"the end ({self.end} s) must come after the start ({self.start} s)")

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def weighted_span(self) -> tuple[float, float, float]:
        """As `EventCondition.from_captions` takes it."""
        return self.start, self.end, self.weight


@dataclass(frozen=True, slots=True)
class Keyframe:
    """The video shows `image` at `time` seconds. It is a path, a PIL image, or an array [H,W,3]."""

    time: float
    image: Any = field(compare=False)
    _identity: str | int = field(init=False, repr=False)  # arrays can be neither hashed nor compared with ==

    def __post_init__(self) -> None:
        object.__setattr__(self, "time", _seconds("time", self.time))
        if self.image is None:
            raise InputError("a keyframe needs an image")
        if isinstance(self.image, PathLike):
            object.__setattr__(self, "image", str(self.image))
        object.__setattr__(self, "_identity", self.image if isinstance(self.image, str) else id(self.image))


@dataclass(frozen=True, slots=True, init=False)
class Timeline:
    """Events may overlap or leave gaps. They are kept in order of start, whatever order they came in.

    `references` are pictures of a subject that stays the same throughout: paths, PIL images or arrays.
    """

    prompt: str
    events: tuple[Event, ...]
    keyframes: tuple[Keyframe, ...]
    references: tuple[Any, ...] = field(hash=False)
    listed: tuple[Event, ...] = field(init=False, compare=False, repr=False)  # in the user's order, as messages count

    def __init__(
        self, prompt: str, events: Iterable[Event], keyframes: Iterable[Keyframe] = (), references: Any = ()
    ) -> None:
        _check_text("prompt", prompt)
        given, pictures = tuple(islice(events, MAX_EVENTS + 1)), tuple(islice(keyframes, MAX_EVENTS + 1))
        if not given:
            raise InputError("a timeline needs at least one event")
        if max(len(given), len(pictures)) > MAX_EVENTS:
            raise InputError(f"a timeline holds at most {MAX_EVENTS:,} events, and as many keyframes")
        if not all(isinstance(event, Event) for event in given):
            raise InputError("each event of a timeline must be an Event(caption, start, end)")
        object.__setattr__(self, "prompt", prompt)
        object.__setattr__(self, "events", tuple(sorted(given, key=event_order)))
        object.__setattr__(self, "listed", self.events if given == self.events else given)
        object.__setattr__(self, "keyframes", _in_order(pictures, self.duration) if pictures else ())
        object.__setattr__(self, "references", listed_references(references))

    @property
    def duration(self) -> float:
        """From 0 to the last end."""
        return max(event.end for event in self.events)

    def scaled_to(self, seconds: float) -> "Timeline":
        """The same timeline, stretched so that its last end is exactly `seconds`."""
        events = stretch(self.listed, 0.0, self.duration, seconds)
        keyframes = [replace(keyframe, time=keyframe.time / self.duration * seconds) for keyframe in self.keyframes]
        return Timeline(self.prompt, events, keyframes, self.references)

    def with_files(self, rename: Callable[[str], str]) -> "Timeline":
        """The same timeline, with `rename` applied to every file that it names. A LoRA's name includes its scale."""
        events, keyframes = [], []
        for number, event in enumerate(self.listed, 1):
            with located(f"event {number}"):
                events.append(replace(event, lora=rename(event.lora)) if event.lora else event)
        for number, keyframe in enumerate(self.keyframes, 1):
            with located(f"keyframe {number}"):
                keyframes.append(replace(keyframe, image=rename(keyframe.image)))
        with located("references"):
            return Timeline(self.prompt, events, keyframes, list(map(rename, self.references)))

    def to_dict(self) -> dict[str, Any]:
        """What a timeline file holds. A weight of 1 is left out, and so is what is absent."""
        events = [
            {"caption": event.caption, "start": event.start, "end": event.end}
            | ({} if event.weight == 1 else {"weight": event.weight})
            | ({} if event.lora is None else {"lora": event.lora})
            for event in self.listed
        ]
        keyframes = [{"time": keyframe.time, "image": keyframe.image} for keyframe in self.keyframes]
        pictures = {"keyframes": keyframes, "references": list(self.references)}
        return {"prompt": self.prompt, "events": events} | {key: found for key, found in pictures.items() if found}

    def flat_prompt(self) -> str:
        """The baseline with order but no timing: `prompt. first, then second`."""
        *earlier, last = (event.caption.strip() for event in self.events)
        story = ", then ".join([*(caption.rstrip(_STOPS + _PAUSES) for caption in earlier), last])
        opening = self.prompt.strip().rstrip(_PAUSES)
        if not opening:
            return story
        closed = opening.rstrip("\"'”’)").endswith(tuple(_STOPS))
        return f"{opening}{'' if closed else '.'} {story}"


def event_order(event: Event) -> tuple[float, float, str, float, str]:
    """A total order, so that the order in which events were given never shows."""
    return event.start, event.end, event.caption, event.weight, event.lora or ""


def stretch(events: Iterable[Event], start: float, end: float, seconds: float) -> list[Event]:
    """Map the interval from `start` to `end` onto 0 to `seconds`."""
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"a timeline must last more than 0 and at most {MAX_SECONDS:,} seconds, not {seconds}")
    stretched = []
    for event in events:
        first, last = ((time - start) / (end - start) * seconds for time in (event.start, event.end))
        last = max(last, math.ulp(0.0))  # rounding must not empty a very short span
        stretched.append(Event(event.caption, min(first, math.nextafter(last, 0.0)), last, event.weight, event.lora))
    return stretched


def listed_references(pictures: Any) -> tuple[Any, ...]:
    """One picture or a list of them, with paths as text."""
    pictures = pictures if isinstance(pictures, list | tuple) else [pictures]
    if len(pictures) > MAX_REFERENCES:
        raise InputError(f"a video takes at most {MAX_REFERENCES} references")
    return tuple([str(picture) if isinstance(picture, PathLike) else picture for picture in pictures])


def _in_order(keyframes: tuple[Keyframe, ...], duration: float) -> tuple[Keyframe, ...]:
    if not all(isinstance(keyframe, Keyframe) for keyframe in keyframes):
        raise InputError("each keyframe of a timeline must be a Keyframe(time, image)")
    ordered = tuple(sorted(keyframes, key=lambda keyframe: keyframe.time))
    if ordered[-1].time > duration:
        with located(f"keyframe {keyframes.index(ordered[-1]) + 1}"):
            raise InputError(f"{ordered[-1].time:g} s is outside the video, which ends at {duration:g} s")
    if twice := [second for first, second in pairwise(ordered) if first.time == second.time]:
        with located(f"keyframe {keyframes.index(twice[0]) + 1}"):
            raise InputError(f"two keyframes are at {twice[0].time:g} s")
    return ordered


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise InputError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not 0 <= float(value) <= MAX_SECONDS:  # NaN fails this too
        raise InputError(f"{name} must be between 0 and {MAX_SECONDS:,} seconds, not {value}")
    return float(value)


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"the {name} must be text, not {type(value).__name__}")
    if value.isascii():
        return
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell half an emoji, on which tokenizers crash
        raise InputError(f"the {name} holds half of a Unicode surrogate pair") from None
