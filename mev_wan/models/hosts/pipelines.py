"""Timelines through a host's unmodified diffusers pipeline."""

import copy
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.files.stored import read_stored
from mev_wan.models.adapters.weights import adapter_of
from mev_wan.models.hosts.captions import check_events_alone, defaults, encode_timelines, frame_stride, set_length
from mev_wan.models.hosts.check import tried_host
from mev_wan.models.hosts.descriptions import Host, transformers_of
from mev_wan.models.hosts.passes import NO_BRANCH, TEXT, accepting_events
from mev_wan.models.samplers import scheduler_shift, shift_key, with_shift
from mev_wan.models.sampling import FILENAME, Sampling, SamplingFile, VideoGrid
from mev_wan.models.sharing import taking_turns
from mev_wan.nn import EventCondition
from mev_wan.nn.bindings import make_binding
from mev_wan.timeline import Timeline

CALLBACK = "callback_on_step_end"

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
    models = transformers_of(pipe)
    if (host := tried_host(models[0])).takes_timelines(pipe):
        return pipe(timelines, num_frames=num_frames, num_videos_per_prompt=num_videos_per_prompt, **options)
    check_events_alone(timelines)
    _check_pipeline(pipe, host)
    adapter = adapter_of(models[0])
    num_frames, fps = set_length(pipe, timelines, num_frames, options)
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
            events, frame_times = EventCondition(*(part[rows] for part in events)), frame_times[rows]
            hook = _events_hook(host, events, frame_times, binding, options)
            for model, called in zip(models, transformers_of(pipe, unwrap=False), strict=True):
                stack.enter_context(accepting_events(model, host))
                stack.enter_context(called.register_forward_pre_hook(hook, with_kwargs=True))
        return pipe(**options)


def _events_hook(host: Host, events: EventCondition, times: Tensor, binding: Any, options: dict[str, Any]) -> Any:
    """A hook that gives the events to each conditional pass. It learns of each step by a callback, put in `options`.

    Batched guidance doubles the batch, with the unconditional half first. Otherwise a step's first pass is
    conditional, and one that follows with another text is not. The texts' values cannot tell: both may be empty.
    """
    names = tuple(signature(host.model.forward).parameters)[1:]  # type: ignore[attr-defined]
    (videos, frames), users_callback = times.shape, options.get(CALLBACK)
    doubled = EventCondition(*(torch.cat([part, part]) for part in events))
    doubled = doubled.keep(torch.arange(2 * videos, device=times.device) >= videos)
    may_lead = any(options.get(name) is not None for name in host.leading_frames_with)
    thread = get_ident()  # another thread may call the pipeline with a plain prompt
    first_pass: dict[str, Any] = {}  # this step's

    def step_ended(pipe: Any, step: int, timestep: Tensor, tensors: dict[str, Any]) -> dict[str, Any]:
        first_pass.clear()
        return {} if users_callback is None else users_callback(pipe, step, timestep, tensors)

    def add_events(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if get_ident() != thread:
            return args, kwargs
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if (batch := len(arguments["hidden_states"])) not in (videos, 2 * videos):
            raise InputError(f"the pipeline denoises {batch} videos at once, and there are timelines for {videos}")
        first_text, first_batch = first_pass.setdefault("text", arguments[TEXT]), first_pass.setdefault("batch", batch)
        if first_batch == videos and arguments[TEXT] is not first_text:
            return args, kwargs
        extra = (found := host.frames_in(arguments) or 0) - frames
        if extra < 0 or (extra and not may_lead):
            raise InputError(
                f"the pipeline denoises {found} latent frames at once, and the timeline covers {frames}: "
                "it must make the whole video in one piece, at the length that num_frames gives"
            )
        padded = pad(times, (extra, 0), value=torch.nan).repeat(batch // videos, 1)
        return args, dict(kwargs, events=events if batch == videos else doubled, frame_times=padded, binding=binding)

    options[CALLBACK] = step_ended
    if wanted := getattr(users_callback, "tensor_inputs", None):  # the pipeline asks diffusers' own classes for these
        options[f"{CALLBACK}_tensor_inputs"] = wanted
    return add_events


def _check_pipeline(pipe: Any, host: Host) -> None:
    if isinstance(pipe, nn.Module):
        raise InputError("run_timeline takes a pipeline, not its transformer")
    models, kind = transformers_of(pipe), type(pipe).__name__
    if host.pipelines and {parent.__name__ for parent in type(pipe).__mro__}.isdisjoint(host.pipelines):
        raise InputError(
            f"{kind} is not known to denoise the whole video at once, so events could reach the wrong frames; "
            f"use {' or '.join(host.pipelines)}"
        )
    if CALLBACK not in defaults(pipe):
        raise InputError(f"{kind} takes no {CALLBACK}, which tells its conditional passes from the others")
    if not all(host.has_text_attention(model) or adapter_of(model) for model in models):
        raise InputError(NO_BRANCH.format(type(models[0]).__name__))


def _check_dense(pipe: Any, host: Host, num_frames: int, self_attention: str) -> None:
    """diffusers' pipelines have no window, so refuse a video that would get one in `MEVWanPipeline`."""
    model = transformers_of(pipe)[0]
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
