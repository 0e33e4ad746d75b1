"""What keyframes and an event's LoRA add to a step, and VACE against diffusers, at Wan 1.3B's width on random weights.

python -m benchmarks.studies.editing_cost keyframes|lora|vace
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel, WanVACEPipeline, WanVACETransformer3DModel
from PIL import Image
from safetensors.torch import save_file

from mev_wan import Event, Keyframe, MEVWanPipeline, Timeline
from mev_wan.diagnostics.bench.contest import Workload
from mev_wan.diagnostics.bench.inputs import FPS, sentence
from mev_wan.diagnostics.bench.rig import Rig, Widths
from mev_wan.diagnostics.bench.timing import run_watching_memory
from mev_wan.diagnostics.bench.video import stock_scheduler, text_encoder, word_tokenizer
from mev_wan.models.adapters.lora import ON_TEXT
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import LORA_TARGETS, add_adapter
from mev_wan.progress import track

RIG = Rig(torch.device("cpu"), Widths())
WAN = {"num_attention_heads": 12, "ffn_dim": 8960}
RANK = 32


def components(transformer: Any, vae_width: int) -> dict[str, Any]:
    tokenizer = word_tokenizer()
    models = {"text_encoder": text_encoder(RIG, len(tokenizer)), "vae": AutoencoderKLWan(base_dim=vae_width).eval()}
    return models | {"tokenizer": tokenizer, "scheduler": stock_scheduler(), "transformer": transformer.eval()}


def three_events(frames: int) -> Timeline:
    events = [Event(sentence(42, n), n, n + 1) for n in range(3)]
    return Timeline(sentence(30), events).scaled_to(frames / FPS)


def step_timer(size: Namespace) -> tuple[MEVWanPipeline, Callable[..., float]]:
    """A pipeline with the default adapter, and a function that gives the CPU seconds of a call's second pass."""
    pipe = MEVWanPipeline(**components(WanTransformer3DModel(**WAN, num_layers=size.layers), vae_width=4))
    add_adapter(pipe.transformer, AdapterDesign())
    pipe.set_progress_bar_config(disable=True)
    clock: list[float] = []
    pipe.transformer.register_forward_pre_hook(lambda *_: clock.append(time.process_time()))
    pipe.transformer.register_forward_hook(lambda *_: clock.append(time.process_time()))

    def step(timeline: Timeline, frames: int) -> float:
        pipe(timeline, None, size.height, size.width, frames, 2, 1.0, output_type="latent")
        return clock[-1] - clock[-2]

    return pipe, step


def print_ratio(ours: Callable[[], float], baseline: Callable[[], float], repeats: int) -> None:
    ours(), baseline()
    rounds = np.array([(ours(), baseline()) for _ in track(range(repeats), "Timing")])
    low, middle, high = np.quantile(rounds[:, 0] / rounds[:, 1], (0.25, 0.5, 0.75))
    seconds = "{:.2f} CPU s against {:.2f}".format(*np.median(rounds, 0))
    print(f"{seconds}: {middle:.3f} times as long (quartiles {low:.3f} and {high:.3f})")


def keyframes(size: Namespace) -> None:
    """Three keyframes, against a video that is three latent frames longer."""
    (_, step), timeline = step_timer(size), three_events(size.frames)
    picture = np.zeros((size.height, size.width, 3), np.uint8)
    pinned = replace(timeline, keyframes=tuple(Keyframe(timeline.duration * n / 4, picture) for n in (1, 2, 3)))
    print_ratio(partial(step, pinned, size.frames), partial(step, timeline, size.frames + 12), size.repeats)


def lora(size: Namespace) -> None:
    """A LoRA on the second event, against a step without it plus the LoRA's bare matrix products."""
    (pipe, step), timeline = step_timer(size), three_events(size.frames)
    factors = {
        name: (torch.randn(RANK, layer.in_features) / 100, torch.randn(layer.out_features, RANK) / 100)
        for name, layer in pipe.transformer.named_modules()
        if name.endswith(LORA_TARGETS) and not name.endswith(ON_TEXT)
    }
    tokens = (size.frames // 4 + 1) * size.height * size.width // 256
    inputs = {width: torch.randn(tokens, width) for width in {down.shape[1] for down, _ in factors.values()}}

    def step_and_products() -> float:
        seconds, start = step(timeline, size.frames), time.process_time()
        for down, up in factors.values():
            inputs[down.shape[1]] @ down.T @ up.T
        return seconds + time.process_time() - start

    with TemporaryDirectory() as folder:
        weights = {f"{name}.lora_{x}.weight": pair[n] for name, pair in factors.items() for n, x in enumerate("AB")}
        save_file(weights, path := Path(folder, "style.safetensors"))
        first, second, third = timeline.events
        styled = replace(timeline, events=(first, replace(second, lora=str(path)), third))
        print_ratio(partial(step, styled, size.frames), step_and_products, size.repeats)


def vace(size: Namespace) -> None:
    """From a prompt, a first picture and a reference to frames, in two guided steps."""
    model = WanVACETransformer3DModel(**WAN, num_layers=size.layers, vace_layers=list(range(0, size.layers, 2)))
    parts = components(model, RIG.widths.vae)
    ours, stock = MEVWanPipeline(**parts), WanVACEPipeline(**parts)
    picture = np.random.default_rng(0).integers(0, 256, (size.height, size.width, 3), np.uint8)
    video, mask = (np.full((1, size.frames, *picture.shape), level, np.float32) for level in (0.5, 1))
    video[0, 0], mask[0, 0] = picture / 255, 0
    options = {"height": size.height, "width": size.width, "num_frames": size.frames, "num_inference_steps": 2}
    options |= {"guidance_scale": 5.0, "negative_prompt": sentence(9), "output_type": "pt"}
    subject, timeline = Image.fromarray(picture[::-1]), three_events(size.frames)
    calls = {
        "diffusers": partial(stock, prompt=timeline.prompt, video=video, mask=mask, reference_images=[subject]),
        "ours": partial(ours, timeline.prompt, image=picture, reference=[subject], shift=3.0),
        "ours, three events": partial(ours, timeline, image=picture, reference=[subject], shift=3.0),
    }

    def run(name: str) -> list[torch.Tensor]:
        return [calls[name](**options, generator=torch.Generator().manual_seed(0)).frames]

    watched = {name: run_watching_memory(Workload(partial(run, name), list(parts.values())), RIG) for name in calls}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for name in track([*calls] * size.repeats, "Timing"):
        start = time.process_time()
        run(name)
        seconds[name].append(time.process_time() - start)
    for name, ((frames,), peak) in watched.items():
        difference = (frames - watched["diffusers"][0][0]).abs().max()
        print(f"{name}: {np.median(seconds[name]):.1f} CPU s, {peak / 1e9:.2f} GB, pixels differ by {difference:.1e}")


def main() -> None:
    studies = {study.__name__: study for study in (keyframes, lora, vace)}
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    for name, default in {"height": 128, "width": 208, "frames": 49, "layers": 2, "repeats": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    torch.manual_seed(0)
    studies[size.study](size)


if __name__ == "__main__":
    main()
