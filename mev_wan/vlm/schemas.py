"""An answer's JSON schema, in the form that constrained decoders take."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

MAX_CHARACTERS, MAX_ITEMS = 400, 32
# Gemini's subset of JSON schema lacks these, and OpenAI refuses them for some models.
TEXT_BOUNDS = {"pattern": "", "minLength": "", "maxLength": "at most {} characters"}
# Gemini unrolls these into its grammar, and refuses one with "too many states".
LIST_BOUNDS = {"minItems": "at least {} items", "maxItems": "at most {} items"}


def closed_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Every field is required and no other is allowed. Parsing the answer still uses the model's defaults."""
    schema = model.model_json_schema()
    for node in subschemas(schema):
        node.pop("default", None)
        if "$ref" in node and node is not schema:  # services refuse a reference with anything beside it
            for name in set(node) - {"$ref"}:
                del node[name]
        if "const" in node:  # Gemini's subset of JSON schema lacks it
            node["enum"] = [node.pop("const")]
        if "properties" in node:
            node |= {"required": list(node["properties"]), "additionalProperties": False}
    return schema


def service_schema(model: type[BaseModel], unbound: Mapping[str, str]) -> dict[str, Any]:
    """The closed schema, with each keyword in `unbound` moved into the description, in the words given."""
    schema = closed_schema(model)
    for node in subschemas(schema):
        if told := [words for key, text in unbound.items() if key in node and (words := text.format(node.pop(key)))]:
            node["description"] = "; ".join(filter(None, [node.get("description"), *told]))
    return schema


def bounded_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Strings and lists with no bound of their own get one, because a small model may never close them."""
    schema = closed_schema(model)
    for node in subschemas(schema):
        if node.get("type") == "string" and "enum" not in node:
            node.setdefault("maxLength", max(MAX_CHARACTERS, node.get("minLength", 0)))
        elif node.get("type") == "array":
            node.setdefault("maxItems", max(MAX_ITEMS, node.get("minItems", 0)))
    return schema


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    named = [child for key in ("properties", "$defs") for child in schema.get(key, {}).values()]
    listed = [child for key in ("anyOf", "oneOf", "allOf", "prefixItems") for child in schema.get(key, [])]
    for child in [*named, *listed, schema.get("items"), schema.get("additionalProperties")]:
        yield from subschemas(child)
