"""Timelines through a host's own stock pipeline."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.models.adapters.weights import design_of
from mev_wan.models.hosts.descriptions import frames_a_patch, host_of
from mev_wan.models.sampling import VideoGrid, frames_for
from mev_wan.nn import EventCondition
from mev_wan.timeline import Timeline, latent_frame_times

CAPTIONS_AT_ONCE = 8


def run_timeline(
    pipe: Any,
    timeline: Timeline | Sequence[Timeline],
    *,
    num_frames: int | None = None,
    num_videos_per_prompt: int = 1,
    **options: Any,
) -> Any:
    """`pipe(prompt, **options)` for one timeline or a batch. A timeline sets the length, unless `num_frames` does.

    Guidance's unconditional half sees the negative prompt and no events.
    """
    timelines = [timeline] if isinstance(timeline, Timeline | str) else list(timeline)
    if not timelines or not all(isinstance(item, Timeline) for item in timelines):
        raise InputError("run_timeline takes a Timeline or a list of them; a plain prompt goes to the pipeline itself")
    if num_videos_per_prompt < 1:
        raise InputError(f"num_videos_per_prompt must be at least 1, not {num_videos_per_prompt}")
    fps, step = _rate_and_step(pipe, options.get("frame_rate"))
    flat = design_of(pipe.transformer).event_preset == "flat"
    options["num_frames"] = frames_for(timelines, fps, VideoGrid(step, 1, 1, 1), num_frames)
    _check_length(options["num_frames"], step)

    # The copies are made here: CogVideoX ignores num_videos_per_prompt, and LTX-Video mixes up their masks.
    rows = torch.arange(len(timelines)).repeat_interleave(num_videos_per_prompt)
    for name in ("negative_prompt", "negative_prompt_embeds", "negative_prompt_attention_mask"):
        if (given := options.get(name)) is not None and not isinstance(given, str):
            if len(given) != len(timelines):
                raise InputError(f"{name} has {len(given)} entries for {len(timelines)} timelines")
            options[name] = given[rows] if isinstance(given, Tensor) else [given[row] for row in rows]
    prompts = [timelines[row].flat_prompt() if flat else timelines[row].prompt for row in rows]
    if flat:
        return pipe(prompt=prompts, **options)

    length = options.get("max_sequence_length")
    events, frame_times = encode_timelines(pipe, timelines, options["num_frames"], fps, length)
    guided = options.get("guidance_scale", _default(pipe, "guidance_scale")) > 1
    batch = rows.repeat(2 if guided else 1).to(frame_times.device)  # the unconditional half comes first
    conditional = torch.arange(len(batch), device=batch.device) >= len(batch) - len(rows)
    timing = {
        "events": EventCondition(*(part[batch] for part in events)).keep(conditional),
        "frame_times": frame_times[batch],
    }
    options["attention_kwargs"] = (options.get("attention_kwargs") or {}) | timing
    return pipe(prompt=prompts, **options)


def encode_timelines(
    pipe: Any,
    timelines: Sequence[Timeline],
    num_frames: int,
    fps: float | None = None,
    max_sequence_length: int | None = None,
) -> tuple[EventCondition, Tensor]:
    """The transformer's `events` and `frame_times` for timelines, each scaled to fill a video of `num_frames`."""
    fps, step = _rate_and_step(pipe, fps)
    _check_length(num_frames, step)
    timelines = [timeline.scaled_to(num_frames / fps) for timeline in timelines]
    captions = list({event.caption: None for timeline in timelines for event in timeline.events})
    tokens = _encode_captions(pipe, captions, max_sequence_length or _default(pipe, "max_sequence_length"))
    events = EventCondition.from_captions(
        [[tokens[event.caption] for event in timeline.events] for timeline in timelines],
        [[event.weighted_span for event in timeline.events] for timeline in timelines],
    )
    times = latent_frame_times(num_frames, fps, getattr(pipe, host_of(pipe.transformer).frame_stride)).tolist()
    padding = times[:1] * (-len(times) % frames_a_patch(pipe.transformer))  # CogVideoX 1.5 drops these from the front
    return events, torch.tensor(padding + times, device=events.tokens.device).expand(len(timelines), -1)


@torch.no_grad()
def _encode_captions(pipe: Any, captions: list[str], length: int) -> dict[str, Tensor]:
    """Each caption's own tokens. These encoders read their padding, so it is as long as a prompt's."""
    tokens: dict[str, Tensor] = {}
    for first in range(0, len(captions), CAPTIONS_AT_ONCE):
        batch = captions[first : first + CAPTIONS_AT_ONCE]
        padded = pipe.encode_prompt(batch, do_classifier_free_guidance=False, max_sequence_length=length)[0]
        token_ids = pipe.tokenizer(batch, truncation=True, max_length=length).input_ids
        tokens |= {text: rows[: len(ids)].clone() for text, rows, ids in zip(batch, padded, token_ids, strict=True)}
    return tokens


def _rate_and_step(pipe: Any, fps: float | None) -> tuple[float, int]:
    """Frames a second, and the step between the lengths that the VAE decodes as asked."""
    host = host_of(pipe.transformer)
    step = getattr(pipe, host.frame_stride) * host.latents_decoded_together
    return host.fps(pipe.transformer.config) if fps is None else fps, step


def _check_length(num_frames: int, step: int) -> None:
    latent_frame_times(num_frames, 1, step)  # refuses any but step·n + 1, and names the nearest


def _default(pipe: Any, argument: str) -> Any:
    return signature(pipe.__call__).parameters[argument].default
