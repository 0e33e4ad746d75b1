"""Wan's transformer on random weights, against stock's: a guided denoising step, and a LoRA training step."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import LORA_TARGETS, add_adapter
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.training.flow import sample_flow

TIMESTEP = 700.0
SHIFT = 3.0  # Wan 1.3B's


def model_contenders(
    trial: Trial, rig: Rig, ours: Callable[[Any], Workload], stock: Callable[[Any], Workload]
) -> list[Contender]:
    """Each side, eager and regionally compiled. Every contender has its own modules, over one copy of the weights."""

    def build(side: str, compiled: bool) -> Workload:
        model = our_model(trial, rig) if side == OURS else stock_model(trial, rig)
        workload = (ours if side == OURS else stock)(model)
        if compiled:
            model.compile_repeated_blocks(fullgraph=True)
        return workload

    eager = [Contender(side, partial(build, side, False)) for side in (STOCK, OURS)]
    return eager + [Contender(f"{side} compiled", partial(build, side, True), compiles=True) for side in (STOCK, OURS)]


def our_model(trial: Trial, rig: Rig, event_preset: str | None = "default") -> MEVWanTransformer3DModel:
    return MEVWanTransformer3DModel.from_wan(stock_model(trial, rig), event_preset)


def stock_model(trial: Trial, rig: Rig) -> WanTransformer3DModel:
    """New modules and parameters on shared storage, so that one contender's LoRA or compilation reaches no other."""
    model = _random_wan(rig, trial.layers)
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.detach()) for weight in model.parameters()})


@lru_cache(maxsize=1)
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


class GuidedStep:
    """Guidance's two passes, on inputs that all contenders share."""

    def __init__(self, trial: Trial, rig: Rig) -> None:
        self.latents, self.timestep = inputs.latents(trial, rig), torch.tensor([TIMESTEP], device=rig.device)
        self.prompt, self.negative_prompt = inputs.padded_text(rig), inputs.padded_text(rig)
        self.timing = inputs.event_condition(trial, rig, rig.widths.text), inputs.frame_times(trial, rig)

    def stock(self, model: Any) -> Workload:
        return self.workload(model, self.prompt, self.negative_prompt)

    def timed(self, model: Any, **options: Any) -> Workload:
        texts = model.prepare(self.prompt, *self.timing), model.prepare(self.negative_prompt)
        return self.workload(model, *texts, **options)

    def workload(self, model: Any, conditional: object, unconditional: object, **options: Any) -> Workload:
        @torch.no_grad()
        def run() -> Outputs:
            model(self.latents, self.timestep, conditional, **options)
            return [model(self.latents, self.timestep, unconditional, **options).sample]

        return Workload(run, (model, self.latents, conditional, unconditional))


def guided_step(trial: Trial, rig: Rig) -> Contest:
    step = GuidedStep(trial, rig)
    note = (
        "Guidance's two passes. Ours has events in the first, and its texts prepared beforehand, as in the pipeline; "
        "stock has no events. Errors are the second pass's, against eager stock."
    )
    return Contest(model_contenders(trial, rig, step.timed, step.stock), STOCK, note)


def lora_step(trial: Trial, rig: Rig) -> Contest:
    design = AdapterDesign()
    latents, text = inputs.latents(trial, rig), inputs.padded_text(rig)
    events, times = inputs.event_condition(trial, rig, rig.widths.text), inputs.frame_times(trial, rig)

    def workload(model: Any, find_loss: Callable[[], Tensor]) -> Workload:
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trainable:
            weight.data = weight.data.float()
        model.train().enable_gradient_checkpointing()
        optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)

        def run() -> Outputs:
            with torch.autocast(rig.device.type, rig.dtype, enabled=rig.dtype != torch.float32):
                loss = find_loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return [loss.detach()]

        return Workload(run, (model, optimizer, latents, text))

    def ours(model: Any) -> Workload:
        from mev_wan.training.data import EventBatch  # Lightning takes seconds to import, and only this case needs it
        from mev_wan.training.module import EventFlowMatching

        add_adapter(model, design)
        module = EventFlowMatching(model, shift=SHIFT, drop_conditions=0)  # a dropped sample would be quicker
        return workload(model, partial(module.loss, EventBatch(latents, text, events, times)))

    def stock(model: Any) -> Workload:
        lora = LoraConfig(r=design.lora_rank, lora_alpha=design.lora_alpha, target_modules=list(LORA_TARGETS))
        model.requires_grad_(False).add_adapter(lora)

        def find_loss() -> Tensor:
            flow = sample_flow(latents, SHIFT)
            return mse_loss(model(flow.noisy.to(rig.dtype), flow.timestep, text).sample.float(), flow.velocity)

        return workload(model, find_loss)

    note = (
        f"Forward, backward and fused AdamW, with checkpointing and a float32 LoRA of rank {design.lora_rank} on the "
        "same projections. Ours is EventFlowMatching's loss with the default adapter; stock has no events."
    )
    return Contest(model_contenders(trial, rig, ours, stock), note=note)
