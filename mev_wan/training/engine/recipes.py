"""What all recipes share, and how one is read: a YAML file over its `base`, then the command line's overrides."""

import json
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from mev_wan.errors import InputError, Schema, describe
from mev_wan.files.layers import expanded, find_file, merged, read_layers

_PACKAGE = Path(__file__).parents[2]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel, or clone


def _typed(value: Any) -> Any:
    """A recipe's scalars are read as text. Where no schema gives their type, they are read as JSON if they can be."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_typed, value))
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value


def listed(value: Any) -> Any:
    """On the command line, a list is `a,b` or `[a, b]`."""
    return [item.strip() for item in value.strip("[]").split(",")] if isinstance(value, str) else value


Folder = Annotated[Path, AfterValidator(expanded)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ValidationSettings(Section):
    every: PositiveInt | None = None  # steps
    count: PositiveInt = 32


class OptimizerSettings(Section):
    name: str | None = None  # a class of torch.optim, or any other by its full path; None for AdamW
    options: Annotated[dict[str, Any], AfterValidator(_typed)] | None = None  # its other arguments
    learning_rate: PositiveFloat = 1e-4
    weight_decay: float = Field(default=0.01, ge=0)
    warmup_steps: int = Field(default=100, ge=0)
    final_rate_factor: float = Field(default=0.1, ge=0, le=1)


class RunRecipe(Section):
    out: Folder
    seed: int = Field(default=0, ge=0, lt=2**32)
    gradient_checkpointing: bool = True
    save_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    allow_changes: bool = False
    validation: ValidationSettings = ValidationSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: dict[str, Any] = Field(default_factory=dict)  # arguments of Lightning's Trainer


def read_recipe_file(schema: type[Schema], shipped: Path, name: str | Path, overrides: Sequence[str]) -> Schema:
    """A YAML file or the name of one in `shipped`, then overrides: `--trainer.max_steps 5` or `trainer.max_steps=5`."""
    path = find_file(Path(name), shipped)
    changes: dict[str, Any] = {}
    # A `class_path` is applied first, or it would replace the arguments that came before it.
    pairs = sorted(_pairs(overrides), key=lambda pair: not pair[0].endswith(".class_path"))
    for key, value in pairs:
        changes = merged(changes, reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value))
    base = changes.pop("base", None)
    sections = {"trainer", *(key for key, field in schema.model_fields.items() if isinstance(field.default, BaseModel))}
    tree = merged(
        read_layers(path, shipped, sections, None if base is None else find_file(Path(str(base)), shipped)), changes
    )
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        place = list(map(str, fault["loc"]))
        where = " with its overrides" if any(key.split(".")[: len(place)] == place for key, _ in pairs) else ""
        if fault["type"] == "extra_forbidden":
            key = ".".join(place)
            nested = [f"{name}.{sub}" for name in sections if isinstance(tree.get(name), dict) for sub in tree[name]]
            close = get_close_matches(key, {*schema.model_fields, *nested} - {key}, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"{path}{where}: {key}: no such key{hint}") from None
        given = f" (given {fault['input'][:60]!r})" if isinstance(fault["input"], str) else ""
        raise InputError(f"{path}{where}: {describe(error)}{given}") from None


def _pairs(overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    words = iter(overrides)
    for word in words:
        key, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(words, None)
        if value is None or not (equals or word.startswith("--")):
            raise InputError(f"{word}: an override is --key value or key=value")
        yield key.replace("-", "_"), None if value == "null" else value
