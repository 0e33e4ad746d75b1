from typing import Literal

from pydantic import BaseModel, Field

from mev_wan.vlm.schemas import bounded_schema, closed_schema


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
    assert inner["properties"]["default"]["description"] == "At most 9 characters."


def test_bounds_go_only_where_there_are_none():
    schema = bounded_schema(Outer)
    notes = schema["properties"]["notes"]["anyOf"][0]
    assert (notes["maxItems"], notes["items"]["maxLength"]) == (32, 400)
    assert schema["$defs"]["Inner"]["properties"]["default"]["maxLength"] == 9
