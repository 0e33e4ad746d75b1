"""The segmenter's recipe. It is read as the adapter's is: YAML, an optional `base`, then overrides."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from mev_wan.annotation.segment_prompts import SCHEMAS, Target
from mev_wan.errors import InputError, describe
from mev_wan.timeline.documents import load_yaml
from mev_wan.timeline.fields import located
from mev_wan.training import recipe as adapter_recipe
from mev_wan.training.recipe import _Folder, _Section

RECIPES = adapter_recipe.RECIPES / "segmenter"


class DataSettings(_Section):
    max_seconds: float = Field(default=30, ge=1)
    max_frames: PositiveInt = 8
    max_side: int = Field(default=512, ge=16)
    single_event_share: float = Field(default=0.25, ge=0, le=0.9)
    num_workers: int = Field(default=0, ge=0)


class OptimizerSettings(_Section):
    learning_rate: PositiveFloat = 1e-5
    weight_decay: float = Field(default=0.01, ge=0)
    warmup_steps: int = Field(default=50, ge=0)
    final_rate_factor: float = Field(default=0.1, ge=0, le=1)


class SegmenterRecipe(_Section):
    model: str
    annotations: _Folder
    videos: _Folder
    out: _Folder
    split: _Folder | None = None
    time_unit: str | None = None
    targets: list[Target] = Field(default=list(SCHEMAS), min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    gradient_checkpointing: bool = True
    fsdp: bool = False
    save_every: PositiveInt = 250
    keep_checkpoints: PositiveInt = 2
    allow_changes: bool = False
    validation: adapter_recipe.ValidationSettings = adapter_recipe.ValidationSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: dict[str, Any] = Field(default_factory=dict)  # arguments of Lightning's Trainer


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> SegmenterRecipe:
    """A YAML file or a shipped recipe's name, then overrides such as `--targets status,timestamps`."""
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if not (path := Path(name) if Path(name).is_file() else shipped.get(str(name))):
        raise InputError(f"{name}: no such file; the shipped recipes are {', '.join(shipped)}")
    with located(path):  # the adapter's reader knows only its own shipped recipes
        own = load_yaml(path, adapter_recipe.MAX_BYTES)
    base = own.get("base") if isinstance(own, dict) else None
    tree = adapter_recipe._with_bases(path, shipped.get(base) if isinstance(base, str) else None)
    for key, value in adapter_recipe._pairs(overrides):
        change = reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        tree = adapter_recipe._merged(tree, change)
    if isinstance(tree.get("targets"), str):
        tree["targets"] = [target.strip() for target in tree["targets"].strip("[]").split(",")]
    try:
        return SegmenterRecipe.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{path}{' with its overrides' if overrides else ''}: {describe(error)}") from None
