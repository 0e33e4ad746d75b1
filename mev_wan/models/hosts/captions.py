"""Timelines as a host takes them: a length and a rate for its pipeline, and events from that pipeline's encoder."""

import logging
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.models.hosts.descriptions import frames_a_patch, host_of, transformers_of
from mev_wan.models.sampling import frames_for
from mev_wan.nn import EventCondition
from mev_wan.timeline import Timeline, latent_frame_times
from mev_wan.timeline.frames import check_positive

CAPTIONS_AT_ONCE = 8
_RATES, _LENGTHS = ("frame_rate", "fps"), ("num_frames", "frames")  # pipelines' names for each
_STRIDES = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
_ENCODER_OPTIONS = ("max_sequence_length", "clean_caption", "complex_human_instruction", "prompt_template")

logger = logging.getLogger(__name__)


def encode_timelines(
    pipe: Any,
    timelines: Sequence[Timeline],
    num_frames: int,
    fps: float | None = None,
    max_sequence_length: int | None = None,
    **options: Any,
) -> tuple[EventCondition, Tensor]:
    """The transformer's `events` and `frame_times` for timelines, each scaled to fill a video of `num_frames`.

    `options` are arguments of the pipeline's call. Those that concern its text encoder apply to the captions.
    """
    check_events_alone(timelines)
    num_frames, fps = set_length(pipe, timelines, num_frames, {"fps": fps})
    timelines = [timeline.scaled_to(num_frames / fps) for timeline in timelines]
    captions = list({event.caption: None for timeline in timelines for event in timeline.events})
    tokens = _encode_captions(pipe, captions, options | {"max_sequence_length": max_sequence_length})
    events = EventCondition.from_captions(
        [[tokens[event.caption] for event in timeline.events] for timeline in timelines],
        [[event.weighted_span for event in timeline.events] for timeline in timelines],
    )
    times = latent_frame_times(num_frames, fps, frame_stride(pipe)).tolist()
    padding = times[:1] * (-len(times) % frames_a_patch(transformers_of(pipe)[0]))  # as CogVideoX 1.5 pads
    return events, torch.tensor(padding + times, device=events.tokens.device).expand(len(timelines), -1)


def check_events_alone(timelines: Sequence[Timeline]) -> None:
    for timeline in timelines:
        asked = {"keyframes": timeline.keyframes, "references": timeline.references}
        asked["an event's lora"] = tuple(event for event in timeline.events if event.lora)
        if what := next(filter(asked.get, asked), None):
            raise InputError(f"diffusers' pipelines cannot honour {what}: leave that out, or use MEVWanPipeline")


def defaults(pipe: Any) -> dict[str, Any]:
    """Each argument of the pipeline's call, with its default."""
    return {name: parameter.default for name, parameter in signature(pipe.__call__).parameters.items()}


def frame_stride(pipe: Any) -> int:
    """How many pixel frames a latent frame holds."""
    named = host_of(transformers_of(pipe)[0]).frame_stride
    for name in _STRIDES if named is None else [named]:
        if isinstance(stride := getattr(pipe, name, None), int):
            return stride
    raise InputError(f"Host.frame_stride: {type(pipe).__name__} has no number {named or ' or '.join(_STRIDES)}")


def set_length(pipe: Any, timelines: Sequence[Timeline], asked: int | None, options: Any) -> tuple[int, float]:
    """The video's frames and their rate. `options` get them under the pipeline's own names, where it has any."""
    own, host = defaults(pipe), host_of(model := transformers_of(pipe)[0])
    usual = next((own[name] for name in _RATES if own.get(name)), None) or host.rate(model.config)
    fps = next((options[name] for name in _RATES if options.get(name) is not None), usual)
    check_positive(fps=fps)
    rate = next((name for name in _RATES if name in own), None)
    length = next((name for name in _LENGTHS if name in own), None)
    asked = options.pop("frames", asked)
    video = options.get("video", options.get("control_video"))
    if video is not None and (length is None or "mask" in own):  # edited, not continued
        is_batch = isinstance(video[0], list) or getattr(video[0], "ndim", 3) == 4
        count = len(video[0] if is_batch else video)
        if length is None:  # the VAE drops the spare frames
            count -= (count - 1) % frame_stride(pipe)
        if asked not in (None, count):
            raise InputError(f"the video sets the length, {count} frames, so num_frames cannot be {asked}")
        asked = count
    step = frame_stride(pipe) * host.latents_decoded_together  # between the lengths that the VAE decodes as asked
    num_frames = frames_for(timelines, fps, step, asked)
    latent_frame_times(num_frames, fps, step)  # refuses any but step·n + 1, and names the nearest
    for name in _RATES:
        options.pop(name, None)
    options |= {name: value for name, value in ((rate, fps), (length, num_frames)) if name is not None}
    return num_frames, fps


@torch.no_grad()
def _encode_captions(pipe: Any, captions: list[str], options: dict[str, Any]) -> dict[str, Tensor]:
    """Each caption's tokens, without padding. Some encoders attend to padding, so captions are padded like a prompt."""
    host, usual = host_of(model := transformers_of(pipe)[0]), defaults(pipe)
    settings = {name: options.get(name, usual[name]) for name in _ENCODER_OPTIONS if name in usual}
    settings["max_sequence_length"] = options["max_sequence_length"] or usual.get("max_sequence_length")
    settings["do_classifier_free_guidance"] = False
    accepted = signature(pipe.encode_prompt).parameters
    settings = {name: value for name, value in settings.items() if name in accepted}
    tokens: dict[str, Tensor] = {}
    for first in range(0, len(captions), CAPTIONS_AT_ONCE):
        batch = captions[first : first + CAPTIONS_AT_ONCE]
        text, *others = pipe.encode_prompt(prompt=batch, **settings)
        masks = (x for x in others if isinstance(x, Tensor) and x.shape == text.shape[:2] and not x.is_floating_point())
        counts = [len(ids) for ids in pipe.tokenizer(batch, verbose=False).input_ids]
        if (mask := next(masks, None)) is None and host.has_text_attention(model):
            mask = text.any(-1)  # the padding is zeros, or else the model reads it as it does a prompt's
        elif mask is None:
            mask = torch.arange(text.shape[1], device=text.device) < text.new_tensor(counts, dtype=torch.long)[:, None]
        if host.after_encoder is not None:  # it moves the padding to the end
            text, mask = host.after_encoder(pipe, text, mask), mask.sort(descending=True).values
        for caption, count, rows, kept in zip(batch, counts, text, mask.bool(), strict=True):
            if count > len(rows):
                logger.warning("%r… is truncated: only %d of its %d tokens are read", caption[:40], len(rows), count)
            tokens[caption] = rows[kept]
    return tokens
