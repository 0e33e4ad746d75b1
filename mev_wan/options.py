"""An option is declared once, as a field of the settings that it changes. Keywords, flags and help follow from that."""

import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from mev_wan.errors import InputError

Declared = Mapping[str, FieldInfo]


def option(default: Any, help: str, placeholder: str | None = None, name: str | None = None, **checks: Any) -> Any:
    """A field that users can set. `name` is a shorter name for it, and `placeholder` stands for its value in help."""
    return Field(default, description=help, examples=[placeholder], title=name, **checks)


def options_of(*groups: type[BaseModel]) -> Declared:
    return {key: field for group in groups for key, field in group.model_fields.items() if field.description}


def pick(group: type[BaseModel], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that belong to this group."""
    return {key: value for key, value in options.items() if key in group.model_fields}


def check_options(keywords: Mapping[str, Any], declared: Declared) -> dict[str, Any]:
    """The keywords that are not None, checked and converted, under their fields' names."""
    keys = {name: key for key, field in declared.items() for name in (key, field.title) if name}
    options: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in keys:
            hint = "".join(f"; did you mean `{close}`?" for close in get_close_matches(name, keys, 1))
            raise InputError(f"there is no option {name!r}{hint}")
        if value is None:
            continue
        if keys[name] in options:
            raise InputError(f"`{name}` is given twice, under both of its names")
        try:
            options[keys[name]] = _validator(declared[keys[name]]).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
            cause = cause.partition(", unable to")[0].replace("a valid ", "a ").replace("a integer", "a whole number")
            raise InputError(f"`{declared[keys[name]].title or name}` {cause}, not {reprlib.repr(value)}") from None
    return options


@cache
def _validator(field: FieldInfo) -> TypeAdapter[Any]:
    checked: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(checked, config=ConfigDict(allow_inf_nan=False))
