"""The answer's JSON, in the official layout: asked for strictly, and accepted as leniently as the scoring rule is."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

SECTIONS = {"event_execution": list, "event_order": dict, "temporal_grounding": list, "boundary_transition": list}
PINNED_CHARACTERS = 100  # a small model fills any room that it is given

Json = dict[str, Any]


class JudgeAnswer(BaseModel):
    """Kept as it came. JSON that answers none of the four questions is a failed call, not a video that scores 0."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _answers_something(self) -> Self:
        given = self.model_extra or {}
        if not any(isinstance(given.get(name), kind) for name, kind in SECTIONS.items()):
            raise ValueError(f"has none of {', '.join(SECTIONS)}")
        return self


@cache
def answer_schema(event_count: int, pinned: bool = False) -> type[JudgeAnswer]:
    """`pinned` fixes each entry's ids by its place, for our own decoder; not every service takes `prefixItems`."""

    class MevEvalAnswer(JudgeAnswer):
        @classmethod
        def model_json_schema(cls, *_: Any, **__: Any) -> Json:
            return _schema(range(1, event_count + 1), pinned)

    return MevEvalAnswer


def _schema(events: Sequence[int], pinned: bool) -> Json:
    def text() -> Json:
        return {"type": "string", "maxLength": PINNED_CHARACTERS} if pinned else {"type": "string"}

    def entries(units: list[Json], verdict: str, schema: Json) -> Json:
        def entry(choices: list[Json]) -> Json:
            ids = {name: _choice([unit[name] for unit in choices]) for name in (choices[0] if choices else ())}
            return _object(**ids, evidence=text(), **{verdict: dict(schema)})

        items = {"prefixItems": [entry([unit]) for unit in units]} if pinned and units else {"items": entry(units)}
        return {"type": "array", **items, "minItems": len(units), "maxItems": len(units)}

    each = [{"event_id": event} for event in events]
    pairs = [{"before_event_id": first, "after_event_id": second} for first, second in combinations(events, 2)]
    boundaries = [{"boundary_id": f"{event}-{event + 1}"} for event in events[:-1]]
    flag = {"type": "boolean"}
    return _object(
        event_execution=entries(each, "executed", flag),
        event_order=_object(pairwise_order=entries(pairs, "correct", flag)),
        temporal_grounding=entries(each, "grounded", flag),
        boundary_transition=entries(boundaries, "score", {"type": "integer", "minimum": 1, "maximum": 5}),
        overall_notes=text(),
    )


def _choice(values: list[Any]) -> Json:
    if isinstance(values[0], str):
        return {"type": "string", "enum": values}
    return {"type": "integer", "minimum": min(values), "maximum": max(values)}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
