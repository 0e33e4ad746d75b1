"""Wan's transformer on random weights, and the four contenders that whole-model cases share."""

import copy
import functools
from collections.abc import Callable

from diffusers import WanTransformer3DModel
from torch import nn

from benchmarks.contest import OURS, OURS_COMPILED, STOCK, STOCK_COMPILED, Contender, Job
from benchmarks.rig import Rig
from benchmarks.trial import Trial
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel


def model_contenders(
    trial: Trial,
    rig: Rig,
    ours: Callable[[MEVWanTransformer3DModel], Job],
    stock: Callable[[WanTransformer3DModel], Job],
) -> list[Contender]:
    """Each side, eager and regionally compiled. Every contender has its own modules, over one copy of the weights."""

    def build(is_ours: bool, compiled: bool) -> Job:
        model = our_model(trial, rig) if is_ours else _twin(_random_wan(rig, trial.layers))
        job = (ours if is_ours else stock)(model)
        if compiled:
            model.compile_repeated_blocks(fullgraph=True)
        return job

    sides = ((STOCK, False, False), (OURS, True, False), (STOCK_COMPILED, False, True), (OURS_COMPILED, True, True))
    return [
        Contender(name, functools.partial(build, is_ours, compiled), compiles=compiled)
        for name, is_ours, compiled in sides
    ]


def our_model(trial: Trial, rig: Rig, event_preset: str | None = "default") -> MEVWanTransformer3DModel:
    return MEVWanTransformer3DModel.from_wan(_twin(_random_wan(rig, trial.layers)), event_preset)


@functools.lru_cache(maxsize=1)
def _random_wan(rig: Rig, layers: int) -> WanTransformer3DModel:
    """In the dtypes that `from_pretrained` gives."""
    widths = rig.widths
    with rig.device:
        model = WanTransformer3DModel(
            num_attention_heads=widths.heads,
            attention_head_dim=widths.head_dim,
            ffn_dim=widths.ffn,
            text_dim=widths.text,
            num_layers=layers,
        )
    for name, weight in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            weight.data = weight.data.to(rig.dtype)
    return model.eval()


def _twin(model: WanTransformer3DModel) -> WanTransformer3DModel:
    """New modules and parameters on the same storage, so that one's LoRA or compilation reaches no other."""
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.detach()) for weight in model.parameters()})
