"""A recipe: everything about one run that trains an adapter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.training.engine.recipes import (
    RECIPES,
    Folder,
    OptimizerSettings,
    RunRecipe,
    Section,
    ValidationSettings,
    listed,
    read_recipe_file,
)

GATE_RATE_FACTOR = 20  # the gates start near zero and have far to go


class DataSettings(Section):
    batch_size: PositiveInt = 1
    num_workers: int = Field(default=0, ge=0)
    max_speedup: PositiveFloat | None = None
    prompt: Literal["short", "middle", "long", "random"] = "short"
    captions: Literal["annotated", "cut"] = "annotated"  # cut: the Ultra-Wan baseline


class ParallelSettings(Section):
    fsdp: bool = False
    context: PositiveInt = 1  # ranks that share each take


class SampleSettings(ValidationSettings):
    count: PositiveInt = 1
    steps: PositiveInt | None = None  # of denoising; by default the model's


class FlowSettings(Section):
    shift: PositiveFloat | None = None  # by default, that of the model's scheduler
    sampling_shift: PositiveFloat | None = Field(default=None, le=1000)  # the adapter's, when it generates
    distribution: Literal["uniform", "logit_normal"] = "uniform"  # of the timesteps, before the shift
    logit_mean: float = Field(default=0, ge=-5, le=5)
    logit_std: PositiveFloat = 1
    drop_conditions: float = Field(default=0.1, ge=0, lt=1)
    expert_steps: PositiveInt = 1  # Wan2.2's two experts take turns of this many steps


class AdapterOptimizerSettings(OptimizerSettings):
    gate_rate_factor: PositiveFloat = GATE_RATE_FACTOR


class Recipe(RunRecipe):
    cache: Folder
    model: str | None = None  # by default, the one that the cache was prepared with
    init: str | None = None  # an adapter to start from
    quantise: Literal["int8"] | None = None  # the frozen base
    keep_attention: bool = True
    compile: bool = False
    attention_backend: str | None = None
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    parallel: ParallelSettings = ParallelSettings()
    samples: SampleSettings = SampleSettings()
    adapter: AdapterDesign = AdapterDesign()
    data: DataSettings = DataSettings()
    flow: FlowSettings = FlowSettings()
    optimizer: AdapterOptimizerSettings = AdapterOptimizerSettings()

    @field_validator("adapter", mode="before")
    @classmethod
    def _list_targets(cls, given: Any) -> Any:
        has_targets = isinstance(given, dict) and "lora_targets" in given
        return given | {"lora_targets": listed(given["lora_targets"])} if has_targets else given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.quantise and self.parallel.fsdp:
            raise ValueError("FSDP cannot shard a quantised base: choose quantise or parallel.fsdp")
        return self


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    return read_recipe_file(Recipe, RECIPES, name, overrides)
