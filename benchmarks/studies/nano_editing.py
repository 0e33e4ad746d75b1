"""How editing scores on nano: keyframes, a LoRA on one event, long videos in pieces, and retakes.

python -m benchmarks.studies.nano_editing [keyframes] [lora] [long] [retakes]
"""

from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from mev_wan import Event, Keyframe, MEVWanPipeline, Timeline
from mev_wan.generation.run import sample_frames
from mev_wan.models.adapters.weights import LORA_TARGETS
from mev_wan.models.vae import encode_frames
from mev_wan.models.wan.text import pad_texts
from mev_wan.timeline import frame_event_indices, pixel_frame_times
from mev_wan.toy import world
from mev_wan.toy.judge import judge, track_ball
from mev_wan.toy.pixel_judge import JUMP
from mev_wan.toy.seams import Remake, score_seams
from mev_wan.training.flow import sample_flow

NEAR, STILL = 3, 0.7  # pixels: from a keyframe's ball; of a move that counts as none
LONG_FRAMES, LONG_EVENTS = 193, 8


def make(pipe: MEVWanPipeline, timelines: Sequence[Timeline], **options: Any) -> list[np.ndarray]:
    videos = dict(sample_frames(pipe, [(timeline, {"seed": n, **options}) for n, timeline in enumerate(timelines)]))
    return [videos[n] for n in range(len(timelines))]


def right_frames(videos: Sequence[np.ndarray], timelines: Sequence[Timeline]) -> str:
    return f"right frames {np.mean([judge(v, t).right for v, t in zip(videos, timelines, strict=True)]):.1%}"


def moves_of(video: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.diff(track_ball(video).centres, axis=0), axis=1)


def keyframes(pipe: MEVWanPipeline, timelines: list[Timeline], rng: np.random.Generator) -> Iterator[str]:
    """The pictures are frames of an exact drawing of each timeline, at random times at least six frames apart."""
    yield f"no keyframes: {right_frames(make(pipe, timelines), timelines)}"
    for count in (1, 3):
        drawings, pinned, places = [world.render(timeline, rng) for timeline in timelines], [], []
        for timeline, drawing in zip(timelines, drawings, strict=True):
            frames = np.sort(rng.integers(1, world.NUM_FRAMES - 6 * (count - 1), count)) + 6 * np.arange(count)
            pictures = [Keyframe((n + 0.5) / world.FPS, drawing[n]) for n in frames]
            pinned.append(Timeline(timeline.prompt, timeline.events, pictures))
            places.append(frames)
        videos, near, stalls = make(pipe, pinned), [], []
        for video, drawing, frames in zip(videos, drawings, places, strict=True):
            apart = (track_ball(video).centres - track_ball(drawing).centres + world.SIZE / 2) % world.SIZE
            near += list(np.linalg.norm(apart - world.SIZE / 2, axis=1)[frames] < NEAR)
            stalls += [(moves_of(video)[max(0, n - 5) : n + 4] < STILL).sum() >= 2 for n in frames]
        right = right_frames(videos, timelines)
        yield f"{count} keyframes: near {np.mean(near):.1%}, stalls {np.mean(stalls):.1%}, {right}"


def lora(pipe: MEVWanPipeline, timelines: list[Timeline], rng: np.random.Generator) -> Iterator[str]:
    """The LoRA draws a larger ball, and goes on each timeline's second event."""
    inside = np.stack([frame_event_indices(t, pixel_frame_times(world.NUM_FRAMES, world.FPS)) == 1 for t in timelines])
    with TemporaryDirectory() as folder:
        path = train_larger_ball(Path(folder, "large.safetensors"), rng)
        styled = [
            Timeline(t.prompt, [t.events[0], replace(t.events[1], lora=str(path)), *t.events[2:]]) for t in timelines
        ]
        videos = {"nothing": make(pipe, timelines), "the event": make(pipe, styled)}
        pipe.load_lora_weights(path)
        videos["the whole video"] = make(pipe, timelines)
        pipe.unload_lora_weights()
    radii = {name: np.sqrt((np.stack(own).max(-1) > 127).sum((2, 3)) / np.pi) for name, own in videos.items()}
    for name, radius in radii.items():
        gains = [
            (r - radii["nothing"])[where].mean()
            for where in (inside, ~inside)
            for r in (radius, radii["the whole video"])
        ]
        yield (
            f"LoRA on {name}: radius {radius[inside].mean():.2f} in the event ({gains[0] / gains[1]:.0%}), "
            f"{radius[~inside].mean():.2f} outside ({gains[2] / gains[3]:.0%}), {right_frames(videos[name], timelines)}"
        )


def train_larger_ball(path: Path, rng: np.random.Generator, steps: int = 250) -> Path:
    """An ordinary style LoRA, trained on nano's base with flat prompts."""
    pipe, timelines = MEVWanPipeline.from_pretrained("nano"), [world.random_timeline(rng) for _ in range(256)]
    with patch.object(world, "RADIUS", 8.5):
        latents = torch.cat([encode_frames(pipe.vae, world.render(timeline, rng)[None]) for timeline in timelines])
    texts = pad_texts(pipe.encode_texts(["", *(timeline.flat_prompt() for timeline in timelines)], 512), 512)
    model = pipe.transformer.requires_grad_(False)
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=list(LORA_TARGETS)))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
    for _ in range(steps):
        rows = torch.randint(len(timelines), (16,))
        flow, text = sample_flow(latents[rows], 5.0), texts[(rows + 1) * (torch.rand(16) >= 0.1)]
        (model(flow.noisy, flow.timestep, text).sample - flow.velocity).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file(get_peft_model_state_dict(model), path)
    return path


def long_timelines(count: int, rng: np.random.Generator) -> list[Timeline]:
    timelines = []
    for _ in range(count):
        edges, captions = np.cumsum([0, *rng.uniform(0.6, 2.4, LONG_EVENTS)]), rng.permutation(list(world.CAPTIONS))
        events = [Event(str(caption), *span) for caption, span in zip(captions, pairwise(edges), strict=False)]
        timelines.append(Timeline(world.PROMPT, events).scaled_to(LONG_FRAMES / world.FPS))
    return timelines


def long(pipe: MEVWanPipeline, timelines: list[Timeline], rng: np.random.Generator) -> Iterator[str]:
    """12 s of eight events. A run of frames that jump counts once."""
    timelines = long_timelines(len(timelines), rng)
    for name, attention in (("under the window", "windowed"), ("in pieces", "auto")):
        videos = make(pipe, timelines, self_attention=attention)
        jumps = np.mean([(np.diff(moves_of(video) > JUMP, prepend=0) > 0).sum() for video in videos])
        yield f"{name}: {jumps:.2f} jumps a video, {right_frames(videos, timelines)}"


def retakes(pipe: MEVWanPipeline, timelines: list[Timeline], rng: np.random.Generator) -> Iterator[str]:
    """A random span of each generated video is made again, with another seed."""
    originals = make(pipe, timelines)
    for frames in (16, 24, 32, 40):
        starts = 1 + 4 * rng.integers(0, (world.NUM_FRAMES - 1 - frames) // 4 + 1, len(timelines))
        spans, asked = [range(start, start + frames) for start in starts], []
        for n, (timeline, span) in enumerate(zip(timelines, spans, strict=True)):
            seconds = span.start / world.FPS, span.stop / world.FPS
            asked.append((timeline, {"seed": len(timelines) + n, "video": originals[n], "redo": seconds}))
        made = dict(sample_frames(pipe, asked))
        score = score_seams([Remake(timelines[n], originals[n], made[n], span) for n, span in enumerate(spans)])
        yield (
            f"{frames / world.FPS:g} s again: seams with a jump {score.jumps:.1%}, in the originals "
            f"{score.original_jumps:.1%}, right new frames {score.right_new_frames:.1%}"
        )


def main() -> None:
    studies = {study.__name__: study for study in (keyframes, lora, long, retakes)}
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--adapter", default="nano")
    parser.add_argument("--timelines", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0, help="of the draw of timelines")
    arguments = parser.parse_args()
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter(arguments.adapter)
    for name in arguments.studies:
        torch.manual_seed(0)
        timelines = world.held_out_timelines(arguments.timelines, arguments.seed)
        for line in studies[name](pipe, timelines, np.random.default_rng(arguments.seed)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
