"""An event's flags, camera label and quality scores, however its file spelled them."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from mev_wan.data.annotations.takes import EventRecord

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
