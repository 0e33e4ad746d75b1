"""The segmenter's recipe. It is read as the adapter's is: YAML, an optional `base`, then overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from mev_wan.annotation.segmenting.prompts import SCHEMAS, Target
from mev_wan.training.engine import recipes
from mev_wan.training.engine.recipes import Folder, Section, read_recipe_file
from mev_wan.training.recipe import ScheduleSettings, ValidationSettings

RECIPES = recipes.RECIPES / "segmenter"


class DataSettings(Section):
    max_seconds: float = Field(default=30, ge=1)
    max_frames: PositiveInt = 8
    max_side: int = Field(default=512, ge=16)
    single_event_share: float = Field(default=0.25, ge=0, le=0.9)
    num_workers: int = Field(default=0, ge=0)


class OptimizerSettings(ScheduleSettings):
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: int = Field(default=50, ge=0)


class SegmenterRecipe(Section):
    model: str
    annotations: Folder
    videos: Folder
    out: Folder
    split: Folder | None = None
    time_unit: str | None = None
    targets: list[Target] = Field(default=list(SCHEMAS), min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    gradient_checkpointing: bool = True
    fsdp: bool = False
    save_every: PositiveInt = 250
    keep_checkpoints: PositiveInt = 2
    allow_changes: bool = False
    validation: ValidationSettings = ValidationSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: dict[str, Any] = Field(default_factory=dict)  # arguments of Lightning's Trainer

    @field_validator("targets", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [target.strip() for target in value.strip("[]").split(",")] if isinstance(value, str) else value


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> SegmenterRecipe:
    """A YAML file or a shipped recipe's name, then overrides such as `--targets status,timestamps`."""
    return read_recipe_file(SegmenterRecipe, RECIPES, name, overrides)
