"""An event's flags, camera label and quality scores, however its file spelled them, and choosing groups by them."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from mev_wan.data.annotations.takes import EventRecord, Take
from mev_wan.errors import InputError
from mev_wan.timeline import EventGroup

FLAG_PREFIXES = ("has_", "is_")
SCORE_PREFIX = "vbench_"
SCORES = "vbench_scores"
CAMERA = "camera_motion_label"
TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}


class Labels(NamedTuple):
    flags: dict[str, bool]  # by MEV's names, such as has_animal
    camera: str | None
    scores: dict[str, float]  # without the vbench_ prefix


def labels_of(record: EventRecord) -> Labels:
    """The event's own entry wins over the release's tables."""
    flags, scores, camera = {}, {}, None
    for fields in (record.metadata or {}, record.fields):
        for key, value in fields.items():
            if key.startswith(FLAG_PREFIXES):
                if (truth := value if isinstance(value, bool) else TRUTH.get(str(value).strip().lower())) is not None:
                    flags[key] = truth
            elif key.startswith(SCORE_PREFIX):
                for name, given in value.items() if isinstance(value, dict) else [(key, value)]:
                    if math.isfinite(score := _number(given)):
                        scores[score_name(name)] = score
        if isinstance(label := fields.get(CAMERA), str):
            camera = camera_name(label) or camera
    return Labels(flags, camera, scores)


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def attribute_name(name: str) -> str:
    """`has_animal` and `animal` are one attribute."""
    return snake_case(name).removeprefix("has_").removeprefix("is_")


def camera_name(label: str) -> str:
    return snake_case(label).replace("_", "-")


def score_name(name: str) -> str:
    return snake_case(name).removeprefix(SCORE_PREFIX)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


@dataclass(frozen=True)
class Subset:
    """A group is inside when all of these hold. An empty subset holds every group."""

    attributes: Collection[str] = ()  # each is true of at least one event
    without_attributes: Collection[str] = ()  # each is true of no event
    camera: Collection[str] = ()  # at least one event has one of these labels
    min_scores: Mapping[str, float] = field(default_factory=dict, hash=False)  # every event reaches each

    def __post_init__(self) -> None:
        for name in ("attributes", "without_attributes", "camera"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for name, least in self.min_scores.items():
            if not math.isfinite(least):
                raise InputError(f"the least {name} must be a number, not {least}")
        if both := set(map(attribute_name, self.attributes)) & set(map(attribute_name, self.without_attributes)):
            raise InputError(f"the attribute {min(both)} is both required and ruled out")

    def __bool__(self) -> bool:
        return bool(self.attributes or self.without_attributes or self.camera or self.min_scores)

    def rejects(self, take: Take, group: EventGroup) -> str | None:
        """Why `group`, one of `take`'s, is outside the subset; None if it is inside."""
        if not self:
            return None
        events = [labels_of(take.records[index] if take.records else EventRecord()) for index in group.indices]
        present = {attribute_name(flag) for event in events for flag, value in event.flags.items() if value}
        for name in self.attributes:
            if attribute_name(name) not in present:
                return f"no event has the attribute {name}"
        for name in self.without_attributes:
            if attribute_name(name) in present:
                return f"an event has the attribute {name}"
        if self.camera and {event.camera for event in events}.isdisjoint(map(camera_name, self.camera)):
            return f"no event has the camera label {' or '.join(self.camera)}"
        for name, least in self.min_scores.items():
            for event in events:
                if (score := event.scores.get(score_name(name))) is None:
                    return f"an event has no {name} score"
                if score < least:
                    return f"an event's {name} is below {least:g}"
        return None

    def check(self, takes: Iterable[Take]) -> None:
        """Refuse a name that appears nowhere, which would quietly select nothing or everything."""
        events = [labels_of(record) for take in takes for record in take.records] if self else []
        flags, scores = {name for e in events for name in e.flags}, {name for e in events for name in e.scores}
        cameras = {event.camera for event in events if event.camera}
        for kind, asked, known, spell in (
            ("attribute", [*self.attributes, *self.without_attributes], flags, attribute_name),
            ("camera label", self.camera, cameras, camera_name),
            ("score", self.min_scores, scores, score_name),
        ):
            for name in asked:
                if spell(name) not in map(spell, known):
                    listing = f"the known ones are {', '.join(sorted(known))}" if known else "the annotations have none"
                    raise InputError(f"no event has the {kind} {name!r}; {listing}")
