"""The fields that timeline files and annotations share: mappings, text, times and spans."""

import re
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mev_wan.errors import InputError
from mev_wan.files.documents import RepeatedKey

DURATION_TOLERANCE = 0.011  # seconds: start, end and duration may each have been rounded to hundredths

_SECONDS = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf))\s*s?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:\.\d+)?)")


def as_mapping(value: object, holding: str) -> dict[str, Any]:
    """`value` with its keys in lower case. `holding` tells the user what was expected in it."""
    if not isinstance(value, dict):
        raise InputError(f"expected a mapping with {holding}, not {_shown(value)}")
    if isinstance(value, RepeatedKey):
        raise InputError(f"the key {_shown(value.key)} is given twice")
    folded = _folded(tuple(value))
    return value if folded is None else dict(zip(folded, value.values(), strict=True))


@lru_cache(maxsize=256)
def _folded(keys: tuple[str, ...]) -> tuple[str, ...] | None:
    """None if they are in lower case already. Cached, since a dataset repeats one set of keys."""
    folded: dict[str, None] = {}
    for key in keys:
        if (name := key.strip().lower()) in folded:
            raise InputError(f"the key {_shown(name)} is given twice")
        folded[name] = None
    return None if tuple(folded) == keys else tuple(folded)


def known_fields(value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    """As `as_mapping`, where any other key is an error."""
    fields = as_mapping(value, ", ".join(keys))
    for key, item in fields.items():
        if key not in keys:
            # Inside {…}, YAML reads whatever follows a comma as another key with no value.
            hint = "; quote text that holds a comma, and write decimals with a point" if item is None else ""
            raise InputError(f"unknown key {reprlib.repr(key)} (the keys are {', '.join(keys)}){hint}")
    return fields


def list_field(fields: dict[str, Any], key: str) -> list[Any]:
    value = fields.get(key)
    if not isinstance(value, list):
        raise InputError(f"{key!r} must be a list, not {_shown(value)}" if key in fields else f"{key!r} is missing")
    return value


def text_field(fields: dict[str, Any], key: str) -> str:
    """Stripped text, empty when the field is absent."""
    value = fields.get(key)
    if isinstance(value, str):
        return value.strip()
    if value is not None:
        raise InputError(f"{key} must be text, not {_shown(value)}")
    return ""


def seconds_field(fields: Mapping[str, Any], key: str) -> float | None:
    """A number, or text such as `1.5`, `1.5s`, `1:30` or `00:01:30.5`. None when the field is absent."""
    value = fields.get(key)
    if value is None or isinstance(value, float):
        return value
    if type(value) is int and abs(value) < 2**53:
        return float(value)
    if isinstance(value, int | str):
        if not (text := str(value).strip()):
            return None
        if number := _SECONDS.fullmatch(text):
            return float(number[1])
        if clock := _CLOCK.fullmatch(text):
            return float(clock[1] or 0) * 3600 + float(clock[2]) * 60 + float(clock[3])
    raise InputError(f"{key} must be seconds, written like 1.5 or 1:30, not {_shown(value)}")


def span_end(start: float, end: float | None, duration: float | None) -> float:
    """The end of a span that gives an end, a duration, or both in agreement."""
    if end is None:
        if duration is None:
            raise InputError("has neither an end nor a duration")
        if not duration > 0:
            raise InputError(f"duration must be more than 0 seconds, not {duration}")
        return round(start + duration, 9)  # 0.1 + 0.2 must meet an event that starts at 0.3
    if duration is not None and end > start and not abs(end - start - duration) <= DURATION_TOLERANCE:
        raise InputError(f"duration {duration} disagrees with start {start} and end {end}")
    return end


def _shown(value: object) -> str:
    """A value, for a message. Never a container's content, which YAML aliases can make enormous."""
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return "nothing" if value is None else reprlib.repr(value)
