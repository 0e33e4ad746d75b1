"""Timelines through a host's unmodified diffusers pipeline."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.files.stored import read_stored
from mev_wan.models.adapters.weights import adapter_of
from mev_wan.models.hosts.captions import (
    RATES,
    check_events_alone,
    check_length,
    defaults,
    encode_timelines,
    frame_stride,
    length_step,
    usual_rate,
)
from mev_wan.models.hosts.check import tried_host
from mev_wan.models.hosts.descriptions import Host, transformers_of
from mev_wan.models.hosts.passes import NO_BRANCH, TEXT, accepting_events
from mev_wan.models.samplers import scheduler_shift, shift_key, with_shift
from mev_wan.models.sampling import FILENAME, Sampling, SamplingFile, VideoGrid, frames_for
from mev_wan.models.sharing import taking_turns
from mev_wan.nn import EventCondition
from mev_wan.nn.bindings import make_binding
from mev_wan.timeline import Timeline
from mev_wan.timeline.frames import check_positive

CALLBACK = "callback_on_step_end"
_LENGTHS = ("num_frames", "frames")  # pipelines' names for it

logger = logging.getLogger(__name__)


def run_timeline(
    pipe: Any,
    timeline: Timeline | Sequence[Timeline],
    *,
    num_frames: int | None = None,
    num_videos_per_prompt: int = 1,
    **options: Any,
) -> Any:
    """`pipe(prompt, **options)` for one timeline or a batch. Afterwards the pipeline is as it was. Threads take turns.

    A timeline sets the length, unless `num_frames` or a video to be edited does. Guidance's unconditional pass sees
    the negative prompt and no events. A host with a text cross-attention needs no adapter. The scheduler runs
    at `shift`, by default the adapter's if it has one. `binding` names another binding, for a model with no adapter.
    """
    timelines: list[Any] = list(timeline) if isinstance(timeline, list | tuple) else [timeline]
    if not timelines or not all(isinstance(item, Timeline) for item in timelines):
        raise InputError("run_timeline takes a Timeline or a list of them; a plain prompt goes to the pipeline itself")
    if num_videos_per_prompt < 1:
        raise InputError(f"num_videos_per_prompt must be at least 1, not {num_videos_per_prompt}")
    for name in ("prompt", "prompt_embeds"):
        if options.pop(name, None) is not None:
            raise InputError(f"the timeline holds the prompt, so leave out {name}")
    transformers = transformers_of(pipe)
    if tried_host(transformers[0]).takes_timelines(pipe):
        return pipe(timelines, num_frames=num_frames, num_videos_per_prompt=num_videos_per_prompt, **options)
    check_events_alone(timelines)
    host, adapter = _host_for(pipe), adapter_of(unwrap_module(transformers[0]))
    num_frames, fps = _set_length(pipe, timelines, num_frames, options)
    _check_dense(pipe, host, num_frames, options.pop("self_attention", "auto"))
    binding = make_binding(name) if (name := options.pop("binding", None)) else None
    sampling = adapter and adapter.sampling
    if shift := options.pop("shift", None) or (sampling and sampling.shift) or (adapter and adapter.flow_shift):
        pipe = _with_shift(pipe, shift)

    # The copies are made here: CogVideoX ignores num_videos_per_prompt, and LTX-Video mixes up their masks.
    rows = torch.arange(len(timelines)).repeat_interleave(num_videos_per_prompt)
    for name, given in list(options.items()):
        if "prompt" in name and isinstance(given, list | Tensor):
            if len(given) != len(timelines):
                raise InputError(f"{name} has {len(given)} entries for {len(timelines)} timelines")
            options[name] = given[rows] if isinstance(given, Tensor) else [given[row] for row in rows]
        elif name.startswith("negative_prompt") and isinstance(given, str) and len(rows) > 1:
            options[name] = [given] * len(rows)
    flat = binding is None and adapter is not None and adapter.design.event_preset == "flat"
    prompts = [timelines[row].flat_prompt() if flat else timelines[row].prompt for row in rows]
    options["prompt"] = prompts if len(prompts) > 1 else prompts[0]  # VACE takes no list
    with taking_turns(pipe), ExitStack() as stack:
        if not flat:
            _check_safety(pipe, timelines)
            others = {name: value for name, value in options.items() if name not in ("num_frames", "fps")}
            events, frame_times = encode_timelines(pipe, timelines, num_frames, fps, **others)
            leading = any(options.get(name) is not None for name in host.leading_frames_with)
            passes = _Passes(host, EventCondition(*(part[rows] for part in events)), frame_times[rows], leading)
            add_events = partial(passes.add_events, binding=binding)
            passes.follow_steps(options)
            for transformer in transformers:
                stack.enter_context(accepting_events(unwrap_module(transformer), host))
                stack.enter_context(transformer.register_forward_pre_hook(add_events, with_kwargs=True))
        return pipe(**options)


class _Passes:
    """Gives the events to each conditional pass of a pipeline's loop.

    Batched guidance doubles the batch, with the unconditional half first. Otherwise a step's first pass is
    conditional, and one that follows with another text is not. The texts' values cannot tell: both may be empty.
    """

    def __init__(self, host: Host, events: EventCondition, frame_times: Tensor, leading_frames: bool) -> None:
        self.host, self.events, self.frame_times, self.leading_frames = host, events, frame_times, leading_frames
        self.names = tuple(signature(host.model.forward).parameters)[1:]  # type: ignore[attr-defined]
        self.thread = get_ident()  # another thread may call the pipeline with a plain prompt
        self.first_pass: tuple[Any, int] | None = None  # this step's text and batch size
        doubled = EventCondition(*(torch.cat([part, part]) for part in events))
        self.doubled = doubled.keep(torch.arange(2 * len(frame_times), device=frame_times.device) >= len(frame_times))

    def follow_steps(self, options: dict[str, Any]) -> None:
        """Put a callback before the user's own in the pipeline's options."""
        callback: Callable[..., dict[str, Any]] | None = options.get(CALLBACK)

        def step_ended(pipe: Any, step: int, timestep: Tensor, tensors: dict[str, Any]) -> dict[str, Any]:
            self.first_pass = None
            return {} if callback is None else callback(pipe, step, timestep, tensors)

        options[CALLBACK] = step_ended
        if hasattr(callback, "tensor_inputs"):  # one of diffusers' classes, which the pipeline would have asked
            options[f"{CALLBACK}_tensor_inputs"] = callback.tensor_inputs  # type: ignore[union-attr]

    def add_events(self, _: nn.Module, args: Any, kwargs: dict[str, Any], binding: Any) -> tuple[Any, dict[str, Any]]:
        if get_ident() != self.thread:
            return args, kwargs
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        text, batch, (videos, frames) = arguments[TEXT], len(arguments["hidden_states"]), self.frame_times.shape
        first_text, first_batch = self.first_pass = self.first_pass or (text, batch)
        if batch not in (videos, 2 * videos):
            raise InputError(f"the pipeline denoises {batch} videos at once, and there are timelines for {videos}")
        if first_batch == videos and text is not first_text:
            return args, kwargs
        extra = (found := self.host.frames_in(arguments) or 0) - frames
        if extra < 0 or (extra and not self.leading_frames):
            raise InputError(
                f"the pipeline denoises {found} latent frames at once, and the timeline covers {frames}: "
                "it must make the whole video in one piece, at the length that num_frames gives"
            )
        times = pad(self.frame_times, (extra, 0), value=torch.nan).repeat(batch // videos, 1)
        events = self.events if batch == videos else self.doubled
        return args, kwargs | {"events": events, "frame_times": times, "binding": binding}


def _host_for(pipe: Any) -> Host:
    if isinstance(pipe, nn.Module):
        raise InputError("run_timeline takes a pipeline, not its transformer")
    models, kind = [unwrap_module(model) for model in transformers_of(pipe)], type(pipe).__name__
    host = tried_host(models[0])
    if host.pipelines and {parent.__name__ for parent in type(pipe).__mro__}.isdisjoint(host.pipelines):
        raise InputError(
            f"{kind} is not known to denoise the whole video at once, so events could reach the wrong frames; "
            f"use {' or '.join(host.pipelines)}"
        )
    if CALLBACK not in defaults(pipe):
        raise InputError(f"{kind} takes no {CALLBACK}, which tells its conditional passes from the others")
    if not all(host.has_text_attention(model) or adapter_of(model) for model in models):
        raise InputError(NO_BRANCH.format(type(models[0]).__name__))
    return host


def _set_length(pipe: Any, timelines: list[Timeline], asked: int | None, options: dict[str, Any]) -> tuple[int, float]:
    """The video's frames and their rate. `options` get them under the pipeline's own names, where it has any."""
    own = defaults(pipe)
    fps = next((options[name] for name in RATES if options.get(name) is not None), usual_rate(pipe))
    check_positive(fps=fps)
    rate = next((name for name in RATES if name in own), None)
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
    num_frames = frames_for(timelines, fps, length_step(pipe), asked)
    check_length(pipe, num_frames)
    for name in RATES:
        options.pop(name, None)
    options |= {name: value for name, value in ((rate, fps), (length, num_frames)) if name is not None}
    return num_frames, fps


def _check_dense(pipe: Any, host: Host, num_frames: int, self_attention: str) -> None:
    """diffusers' pipelines have no window, so refuse a video that would get one in `MEVWanPipeline`."""
    model = unwrap_module(transformers_of(pipe)[0])
    if positions := model.config.get("rope_max_seq_len"):
        VideoGrid(frame_stride(pipe), 1, 1, positions).check(Sampling(height=1, width=1, num_frames=num_frames))
    if self_attention == "dense":
        return
    adapter, longest = adapter_of(model), host.trained_frames and host.trained_frames(model.config)
    if longest and (stored := Path(pipe.name_or_path or "", FILENAME)).is_file():
        longest = read_stored(stored, SamplingFile).sampling.num_frames
    if longest and adapter and adapter.sampling:
        longest = max(longest, adapter.sampling.num_frames)
    if adapter and adapter.design.window:
        longest = 1 + frame_stride(pipe) * (adapter.design.window - 1)
    if self_attention != "auto" or (longest and num_frames > longest):
        raise InputError(
            f"{type(pipe).__name__} has no windowed self-attention, which this model needs past {longest} frames, and "
            f'the video has {num_frames}. Use MEVWanPipeline, or pass `self_attention="dense"` to run it as it is'
        )


def _with_shift(pipe: Any, shift: float) -> Any:
    """The pipeline, or a shallow copy of it whose scheduler has this shift."""
    if shift == scheduler_shift(pipe.scheduler):
        return pipe
    config = pipe.scheduler.config
    if shift_key(type(pipe.scheduler).__name__) not in config or config.get("use_dynamic_shifting"):
        raise InputError(f"this {type(pipe.scheduler).__name__} cannot run at a shift of {shift:g}")
    logger.info("Sampling at shift %g, in the place of the scheduler's %g", shift, scheduler_shift(pipe.scheduler))
    pipe = copy.copy(pipe)
    pipe.scheduler = with_shift(pipe.scheduler, shift)
    return pipe


def _check_safety(pipe: Any, timelines: list[Timeline]) -> None:
    """Cosmos's licence requires its check of all text, and its pipeline sees only the prompt."""
    if hasattr(checker := getattr(pipe, "safety_checker", None), "check_text_safety"):
        checker.to(pipe._execution_device)  # type: ignore[union-attr]
        for caption in dict.fromkeys(event.caption for timeline in timelines for event in timeline.events):
            if not checker.check_text_safety(caption):  # type: ignore[union-attr]
                raise InputError(f"the pipeline's safety checker refuses the caption {caption!r}")
