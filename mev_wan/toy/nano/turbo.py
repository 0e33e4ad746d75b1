"""nano-turbo's LoRA: four unguided passes, distilled on flat prompts alone, as Wan's published few-step LoRAs were."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from mev_wan.files.stored import save_tensors
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import adapter_parameters, add_adapter
from mev_wan.models.few_steps import SCHEDULES
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.text import pad_texts
from mev_wan.progress import track
from mev_wan.toy import world
from mev_wan.toy.nano.optimise import minimise
from mev_wan.toy.nano.text import random_flat_prompt
from mev_wan.toy.nano.transformer import BATCH_SIZE, TEXT_LENGTH

SIGMAS = torch.tensor([*SCHEDULES["lightx2v"].timesteps, 0]) / 1000
TEACHER_STEPS = 3  # guided ones, for each of the student's
TEACHER_GUIDANCE = 7.0  # above nano's own, since the student learns only part of it
STEPS_PER_BATCH = 20  # of the teacher's trajectories


def distil(base: Path, steps: int, rng: np.random.Generator) -> None:
    """Teach each Euler step to land where the base's guided sampling does, and save the LoRA in `base`."""
    pipe = MEVWanPipeline.from_pretrained(base, dtype=torch.float32)
    model, count = pipe.transformer, BATCH_SIZE * (steps // STEPS_PER_BATCH + 1)
    # Most prompts name one event, which is all that a frame sees of a timeline.
    timelines = [world.random_timeline(rng, max_events=most) for most in rng.choice([1, world.MAX_EVENTS], count)]
    texts = pipe.encode_texts([random_flat_prompt(timeline, rng) for timeline in timelines], TEXT_LENGTH)
    empty = model.prepare(pad_texts(pipe.encode_texts([""], TEXT_LENGTH) * BATCH_SIZE, TEXT_LENGTH))

    def velocity(x: Tensor, sigma: Tensor, text: Tensor) -> Tensor:
        return model(x, 1000 * sigma.expand(len(x)), text).sample

    @torch.no_grad()
    def trajectories(text: Tensor) -> Tensor:
        noise = pipe.prepare_latents(len(text), 16, world.SIZE, world.SIZE, world.NUM_FRAMES, torch.float32)
        text, points = model.prepare(text), [noise]
        for first, last in pairwise(SIGMAS):
            x = points[-1]
            for now, later in pairwise(torch.linspace(first, last, TEACHER_STEPS + 1)):
                guided = velocity(x, now, empty).lerp(velocity(x, now, text), TEACHER_GUIDANCE)
                x = x + (later - now) * guided
            points.append(x)
        return torch.stack(points, 1)

    firsts = track(range(0, count, BATCH_SIZE), "nano: teacher")
    paths = torch.cat([trajectories(pad_texts(texts[first : first + BATCH_SIZE], TEXT_LENGTH)) for first in firsts])
    add_adapter(model, AdapterDesign(event_preset="flat"))

    def loss_at(_: int) -> Tensor:
        picks, step = rng.integers(count, size=BATCH_SIZE), torch.randint(len(SIGMAS) - 1, (BATCH_SIZE,))
        x, target = paths[picks, step], paths[picks, step + 1]
        wanted = (target - x) / (SIGMAS[step + 1] - SIGMAS[step]).view(-1, 1, 1, 1, 1)
        return mse_loss(velocity(x, SIGMAS[step], pad_texts([texts[pick] for pick in picks], TEXT_LENGTH)), wanted)

    minimise("nano: turbo", model, loss_at, steps, learning_rate=2e-3)
    lora = {f"transformer.{name}": weight.detach().half() for name, weight in adapter_parameters(model).items()}
    save_tensors(base / "turbo.safetensors", lora)
