"""A recipe: everything about one run that trains an adapter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.training.engine.recipes import RECIPES, Folder, Section, read_recipe_file


class DataSettings(Section):
    batch_size: PositiveInt = 1
    num_workers: int = Field(default=0, ge=0)
    max_speedup: PositiveFloat | None = None
    prompt: Literal["short", "middle", "long", "random"] = "short"
    captions: Literal["annotated", "cut"] = "annotated"  # cut: the Ultra-Wan baseline


class ParallelSettings(Section):
    fsdp: bool = False
    context: PositiveInt = 1  # ranks that share each take


class ValidationSettings(Section):
    every: PositiveInt | None = None  # steps
    count: PositiveInt = 32


class SampleSettings(ValidationSettings):
    count: PositiveInt = 1
    steps: PositiveInt | None = None  # of denoising; by default the model's


class FlowSettings(Section):
    shift: PositiveFloat | None = None  # by default, that of the model's scheduler
    drop_conditions: float = Field(default=0.1, ge=0, lt=1)


class ScheduleSettings(Section):
    learning_rate: PositiveFloat = 1e-4
    weight_decay: float = Field(default=0.01, ge=0)
    warmup_steps: int = Field(default=100, ge=0)
    final_rate_factor: float = Field(default=0.1, ge=0, le=1)


class OptimizerSettings(ScheduleSettings):
    gate_rate_factor: PositiveFloat = 20


class Recipe(Section):
    cache: Folder
    out: Folder
    model: str | None = None  # by default, the one that the cache was prepared with
    seed: int = Field(default=0, ge=0, lt=2**32)
    gradient_checkpointing: bool = True
    keep_attention: bool = True
    compile: bool = False
    attention_backend: str | None = None
    save_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    allow_changes: bool = False
    parallel: ParallelSettings = ParallelSettings()
    validation: ValidationSettings = ValidationSettings()
    samples: SampleSettings = SampleSettings()
    adapter: AdapterDesign = AdapterDesign()
    data: DataSettings = DataSettings()
    flow: FlowSettings = FlowSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: dict[str, Any] = Field(default_factory=dict)  # arguments of Lightning's Trainer


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    return read_recipe_file(Recipe, RECIPES, name, overrides)
