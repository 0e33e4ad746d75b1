"""The transformer as sampling calls it: one plain forward, and guided steps."""

from typing import Any

import torch
from torch import Tensor

from benchmarks import inputs
from benchmarks.contest import OURS, STOCK, Contender, Contest, Job, Outputs
from benchmarks.rig import Rig
from benchmarks.trial import Trial
from benchmarks.wan import model_contenders, our_model
from mev_wan.models.sampling import MAX_WINDOW
from mev_wan.models.window import TimeWindow

TIMESTEP = 700.0
FLAT, SHORT, LONG = "flat prompt", "a tenth of the frames", "all the frames"


def forward(trial: Trial, rig: Rig) -> Contest:
    arguments = inputs.latents(trial, rig), torch.tensor([TIMESTEP], device=rig.device), inputs.padded_text(rig)

    def job(model: Any) -> Job:
        return Job(torch.no_grad()(lambda: [model(*arguments).sample]), (model, arguments))

    note = "Both sides take stock's call, with no events. Errors are against eager stock."
    return Contest(model_contenders(trial, rig, job, job), STOCK, note)


class _Step:
    """Guidance's two passes, on inputs that all contenders share."""

    def __init__(self, trial: Trial, rig: Rig) -> None:
        self.latents, self.timestep = inputs.latents(trial, rig), torch.tensor([TIMESTEP], device=rig.device)
        self.prompt, self.negative_prompt = inputs.padded_text(rig), inputs.padded_text(rig)
        self.timing = inputs.event_condition(trial, rig, rig.widths.text), inputs.frame_times(trial, rig)

    def stock(self, model: Any) -> Job:
        return self._job(model, self.prompt, self.negative_prompt)

    def flat(self, model: Any, prompt: Tensor) -> Job:
        return self._job(model, model.prepare(prompt), model.prepare(self.negative_prompt))

    def timed(self, model: Any, **options: Any) -> Job:
        texts = model.prepare(self.prompt, *self.timing), model.prepare(self.negative_prompt)
        return self._job(model, *texts, **options)

    def windowed(self, model: Any) -> Job:
        return self.timed(model, attention_kwargs={"window": TimeWindow.anchored(MAX_WINDOW, *self.timing)})

    def _job(self, model: Any, conditional: object, unconditional: object, **options: Any) -> Job:
        @torch.no_grad()
        def run() -> Outputs:
            model(self.latents, self.timestep, conditional, **options)
            return [model(self.latents, self.timestep, unconditional, **options).sample]

        return Job(run, (model, self.latents, conditional, unconditional))


def guided_step(trial: Trial, rig: Rig) -> Contest:
    step = _Step(trial, rig)
    note = (
        "Guidance's two passes. Ours has events in the first, and its texts prepared beforehand, as in the pipeline; "
        "stock has no events. Errors are the second pass's, against eager stock."
    )
    return Contest(model_contenders(trial, rig, step.timed, step.stock), STOCK, note)


def binding(trial: Trial, rig: Rig) -> Contest:
    step, model = _Step(trial, rig), our_model(trial, rig, event_preset=None)
    listed = inputs.padded_text(rig, inputs.PROMPT_TOKENS + int(step.timing[0].token_mask.sum()))
    contenders = [Contender(FLAT, lambda: step.flat(model, listed)), Contender(OURS, lambda: step.timed(model))]
    return Contest(contenders, note="Captions bound through Wan's text attention, against one prompt that lists them.")


def long_step(trial: Trial, rig: Rig) -> Contest:
    step = _Step(trial, rig)
    note = f"Ours has events and a window of {MAX_WINDOW} latent frames. Stock is dense, and has no events."
    return Contest(model_contenders(trial, rig, step.windowed, step.stock), note=note)


def growth(trial: Trial, rig: Rig) -> Contest:
    model = our_model(trial, rig)

    def contender(name: str, frames: int) -> Contender:
        return Contender(name, lambda: _Step(trial.but(frames=frames), rig).windowed(model)._replace(holds=()))

    contenders = [contender(SHORT, trial.frames // 40 * 4 + 1), contender(LONG, trial.frames)]
    return Contest(contenders, note="Both are windowed. Memory leaves out the weights, which would hide its growth.")
