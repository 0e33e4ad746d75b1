from typing import Annotated, Literal

from pydantic import BaseModel, Field

from mev_wan.vlm.schemas import LIST_BOUNDS, TEXT_BOUNDS, bounded_schema, closed_schema, service_schema


class Inner(BaseModel):
    kind: Literal["only"]
    default: str = Field("", max_length=9)  # a field that is named like a keyword


class Outer(BaseModel):
    inner: Inner = Field(description="beside a reference")
    notes: list[str] | None = None


def test_a_closed_schema_keeps_to_what_services_take():
    schema = closed_schema(Outer)
    inner = schema["$defs"]["Inner"]
    assert (schema["required"], inner["required"]) == (["inner", "notes"], ["kind", "default"])
    assert schema["additionalProperties"] is inner["additionalProperties"] is False
    assert schema["properties"]["inner"] == {"$ref": "#/$defs/Inner"}
    assert inner["properties"]["kind"]["enum"] == ["only"]


def test_a_service_is_told_in_words_the_bounds_that_it_may_refuse():
    class Bounded(Outer):
        words: list[Annotated[str, Field(min_length=1, pattern="^a")]] = Field(max_length=3, description="seen")

    schema = service_schema(Bounded, TEXT_BOUNDS | LIST_BOUNDS)
    words = {"type": "array", "items": {"type": "string"}, "title": "Words", "description": "seen; at most 3 items"}
    assert schema["properties"]["words"] == words
    assert schema["$defs"]["Inner"]["properties"]["default"]["description"] == "at most 9 characters"


def test_bounds_go_only_where_there_are_none():
    schema = bounded_schema(Outer)
    notes = schema["properties"]["notes"]["anyOf"][0]
    assert (notes["maxItems"], notes["items"]["maxLength"]) == (32, 400)
    assert schema["$defs"]["Inner"]["properties"]["default"]["maxLength"] == 9
