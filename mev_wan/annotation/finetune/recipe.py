"""The segmenter's recipe. It is read as the adapter's is: YAML, an optional `base`, then overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from mev_wan.annotation.segmenting.prompted import SCHEMAS, Target
from mev_wan.training.engine import recipes
from mev_wan.training.engine.recipes import Folder, OptimizerSettings, RunRecipe, Section, listed, read_recipe_file

RECIPES = recipes.RECIPES / "segmenter"


class DataSettings(Section):
    max_seconds: float = Field(default=30, ge=1)
    max_frames: PositiveInt = 8
    max_side: int = Field(default=512, ge=16)
    single_event_share: float = Field(default=0.25, ge=0, le=0.9)
    num_workers: int = Field(default=0, ge=0)


class SegmenterOptimizerSettings(OptimizerSettings):
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: int = Field(default=50, ge=0)


class SegmenterRecipe(RunRecipe):
    model: str
    annotations: Folder
    videos: Folder
    split: Folder | None = None
    time_unit: str | None = None
    targets: Annotated[list[Target], BeforeValidator(listed)] = Field(default=list(SCHEMAS), min_length=1)
    fsdp: bool = False
    save_every: PositiveInt = 250
    data: DataSettings = DataSettings()
    optimizer: SegmenterOptimizerSettings = SegmenterOptimizerSettings()


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> SegmenterRecipe:
    """A YAML file or a shipped recipe's name, then overrides such as `--targets status,timestamps`."""
    return read_recipe_file(SegmenterRecipe, RECIPES, name, overrides)
