"""More of the transformer: a plain forward, events with no adapter, long takes and the fast preset."""

from functools import partial
from typing import Any

import torch
from diffusers import WanPipeline

from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Workload
from mev_wan.diagnostics.bench.results import OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.steps import TIMESTEP, GuidedStep, model_contenders, our_model
from mev_wan.diagnostics.bench.video import stock_scheduler, text_encoder, word_tokenizer
from mev_wan.models.sampling import MAX_WINDOW, Sampling
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.window import TimeWindow

FLAT, SHORT, LONG = "flat prompt", "a tenth of the frames", "all the frames"
STOCK_STEPS = 4


def forward(trial: Trial, rig: Rig) -> Contest:
    arguments = inputs.latents(trial, rig), torch.tensor([TIMESTEP], device=rig.device), inputs.padded_text(rig)

    def workload(model: Any) -> Workload:
        return Workload(torch.no_grad()(lambda: [model(*arguments).sample]), (model, arguments))

    note = "Both sides take stock's call, with no events. Errors are against eager stock."
    return Contest(model_contenders(trial, rig, workload, workload), STOCK, note)


def binding(trial: Trial, rig: Rig) -> Contest:
    step, model = GuidedStep(trial, rig), our_model(trial, rig, event_preset=None)
    listed = inputs.padded_text(rig, inputs.PROMPT_TOKENS + int(step.timing[0].token_mask.sum()))
    flat = Contender(FLAT, lambda: step.workload(model, model.prepare(listed), model.prepare(step.negative_prompt)))
    contenders = [flat, Contender(OURS, lambda: step.timed(model))]
    return Contest(contenders, note="Captions bound through Wan's text attention, against one prompt that lists them.")


def _windowed(step: GuidedStep, model: Any) -> Workload:
    return step.timed(model, attention_kwargs={"window": TimeWindow.anchored(MAX_WINDOW, *step.timing)})


def long_step(trial: Trial, rig: Rig) -> Contest:
    step = GuidedStep(trial, rig)
    note = f"Ours has events and a window of {MAX_WINDOW} latent frames. Stock is dense, and has no events."
    return Contest(model_contenders(trial, rig, partial(_windowed, step), step.stock), note=note)


def growth(trial: Trial, rig: Rig) -> Contest:
    model = our_model(trial, rig)

    def contender(name: str, frames: int) -> Contender:
        return Contender(name, lambda: _windowed(GuidedStep(trial.but(frames=frames), rig), model)._replace(holds=()))

    contenders = [contender(SHORT, trial.frames // 40 * 4 + 1), contender(LONG, trial.frames)]
    return Contest(contenders, note="Both are windowed. Memory leaves out the weights, which would hide its growth.")


def fast(trial: Trial, rig: Rig) -> Contest:
    timeline, tokenizer, steps = inputs.timeline(trial), word_tokenizer(), Sampling().num_inference_steps
    size = {"height": trial.height, "width": trial.width, "num_frames": trial.frames, "output_type": "latent"}
    with rig.device:
        encoder = text_encoder(rig, len(tokenizer))

    def workload(pipeline: Any, transformer: Any, prompt: Any, steps: int, **options: str) -> Workload:
        pipe = pipeline(tokenizer, encoder, None, stock_scheduler(), transformer)
        pipe.set_progress_bar_config(disable=True)
        return Workload(
            lambda: [pipe(prompt, num_inference_steps=steps, **size | options).frames], transformer, steps=steps
        )

    contenders = model_contenders(
        trial,
        rig,
        ours=lambda model: workload(MEVWanPipeline, model, timeline, steps, preset="fast"),
        stock=lambda model: workload(WanPipeline, model, timeline.prompt, STOCK_STEPS),
    )
    note = (
        f"The pipeline's call without decoding, for each step. Ours runs all {steps} steps, on a schedule of reuse "
        f"that does not depend on the weights. Stock's steps are all alike, so it runs {STOCK_STEPS}."
    )
    return Contest(contenders, note=note)
