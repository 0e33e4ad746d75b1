"""One step of LoRA training, against diffusers with peft."""

from typing import Any

import torch
from peft import LoraConfig
from torch.nn.functional import mse_loss

from benchmarks import inputs
from benchmarks.contest import Contest, Job, Outputs
from benchmarks.rig import Rig
from benchmarks.trial import Trial
from benchmarks.wan import model_contenders
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import LORA_TARGETS, add_adapter
from mev_wan.training.flow import sample_flow

SHIFT = 3.0  # Wan 1.3B's


def contest(trial: Trial, rig: Rig) -> Contest:
    design = AdapterDesign()
    latents, text = inputs.latents(trial, rig), inputs.padded_text(rig)
    events, times = inputs.event_condition(trial, rig, rig.widths.text), inputs.frame_times(trial, rig)

    def job(model: Any, **conditions: object) -> Job:
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trainable:
            weight.data = weight.data.float()
        model.train().enable_gradient_checkpointing()
        optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)

        def run() -> Outputs:
            flow = sample_flow(latents, SHIFT)
            with torch.autocast(rig.device.type, torch.bfloat16, enabled=rig.dtype == torch.bfloat16):
                prediction = model(flow.noisy.to(rig.dtype), flow.timestep, text, **conditions).sample
            loss = mse_loss(prediction.float(), flow.velocity)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return [loss.detach()]

        return Job(run, (model, optimizer, latents, text, conditions))

    def ours(model: Any) -> Job:
        add_adapter(model, design)
        return job(model, events=events, frame_times=times)

    def stock(model: Any) -> Job:
        lora = LoraConfig(r=design.lora_rank, lora_alpha=design.lora_alpha, target_modules=list(LORA_TARGETS))
        model.requires_grad_(False).add_adapter(lora)
        return job(model)

    note = (
        f"Forward, backward and fused AdamW, with checkpointing and a float32 LoRA of rank {design.lora_rank} on the "
        "same projections. Ours also trains the event branch; stock has no events."
    )
    return Contest(model_contenders(trial, rig, ours, stock), note=note)
