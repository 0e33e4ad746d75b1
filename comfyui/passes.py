"""What a patched model does around each pass. The events follow the timeline's conditioning, whatever the guider."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.models.adapters.bindings import bind_events
from mev_wan.models.window import TimeWindow
from mev_wan.nn import BoundEvents, EventCondition, TimedText
from mev_wan.timeline import latent_frame_times

from .attention import PASS, Pass, add_full_rank_branch, attend_in_window, attend_to_text

TIMELINE, ADAPTER = "mev_wan_timeline", "mev_wan_adapter"
MODELS = ("WanModel", "VaceWanModel", "CameraWanModel")  # the others lay out their frames in ways of their own


def wan_of(model: Any) -> Any:
    if (name := type(wan := getattr(model.model, "diffusion_model", model.model)).__name__) not in MODELS:
        raise InputError(f"`model` is a {name}, and timelines need Wan's text, image, VACE or camera model")
    return wan


def patched(model: Any, key: str, value: Any) -> Any:
    """A clone that holds a timeline or an adapter. Each pass looks for both, so the nodes go in either order."""
    model = model.clone()
    model.model_options["transformer_options"][key] = value
    model.object_patches = _attentions(model) | model.object_patches
    for kind, wrapper in (("outer_sample", _sample), ("apply_model", _apply_model)):
        model.remove_wrappers_with_key(kind, "mev_wan")
        model.add_wrapper_with_key(kind, "mev_wan", wrapper)
    return model


def _attentions(model: Any) -> dict[str, Any]:
    adapter = model.model_options["transformer_options"].get(ADAPTER)
    ours: Any = {"cross_attn": attend_to_text, "self_attn": adapter and adapter.design.window and attend_in_window}
    layers = (name.rpartition(".") for name, _ in wan_of(model).named_modules())
    return {f"diffusion_model.{b}.{part}.forward": partial(ours[part], b) for b, _, part in layers if ours.get(part)}


def _sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a workflow in which the timeline or the adapter would be left out in silence."""
    guider, model = executor.class_obj, executor.class_obj.model_patcher
    for name, ours in _attentions(model).items():
        if getattr(model.object_patches.get(name), "func", None) is not ours.func:
            raise InputError(f"another node replaces {name}, which a timeline or its adapter needs: remove that node")
    marks = [cond["model_conds"].get(TIMELINE) for conds in guider.conds.values() for cond in conds]
    if {mark.cond for mark in marks if mark} != {model.model_options["transformer_options"].get(TIMELINE)} - {None}:
        raise InputError("the sampler needs both `model` and `positive` from Wan Timeline nodes with the same timeline")
    return executor(*args, **kwargs)


def _apply_model(
    executor: Any, x: Tensor, t: Tensor, concat: Any, prompt: Tensor, control: Any, options: Any, **conds: Any
) -> Tensor:
    run, marked = Pass(executor.class_obj.diffusion_model, options.get(ADAPTER)), conds.pop(TIMELINE, None)
    length, frames = _frames(run.wan, x, options.get("context_window"), conds)
    events, times = _timed(options[TIMELINE], length) if TIMELINE in options else (None, None)
    if (limit := run.adapter and run.adapter.design.window) and len(frames) > limit:
        if frames.tolist() != list(range(length)) or "rope_options" in options:
            raise InputError("this adapter's window cannot go with reference frames, context windows or scaled RoPE")
        rope = SimpleNamespace(t_dim=run.wan.rope_embedder.axes_dim[0])
        run.window = TimeWindow.anchored(limit, events, times).plan(SimpleNamespace(rope=rope), x)
    if marked is not None and events is not None and times is not None:
        # ConditioningZeroOut makes a negative of the positive, and keeps all of it but the text.
        events = EventCondition(*(part.expand(len(x), *part.shape[1:]) for part in events))
        events = events.keep(prompt.flatten(1).any(1).cpu())
        times = pad(times, (0, 1), value=torch.nan).expand(len(x), -1)  # frame −1 sees no event
        in_text, run.events = (b and _select(b, frames, x.device) for b in bind_events(run.adapter, events, times))
        run.text = TimedText.of(prompt := prompt.to(x.device), in_text)
        rows = [run.text.tokens] if in_text or not run.events else [run.text.tokens, run.events.tokens.flatten(1, 2)]
        prompt, run.rows = torch.cat([prompt, *rows], 1), sum(part.shape[1] for part in rows)  # ComfyUI embeds them all
    patches = options.get("patches", {})
    patches = patches | {"attn2_patch": [add_full_rank_branch, *patches.get("attn2_patch", ())]}
    return executor(x, t, concat, prompt, control, options | {PASS: run, "patches": patches}, **conds)


def _frames(wan: Any, x: Tensor, window: Any, conds: dict[str, Any]) -> tuple[int, Tensor]:
    """The video's length in latent frames, and which of them each frame of tokens is, or −1 for a reference picture."""
    references = 0
    if "vace_context" in conds:  # its references lead the latent, with a mask and a masked video of zero
        is_zero = conds["vace_context"][0, :, 16:].abs().amax((1, 3, 4)) < 0.02  # within half precision
        references = int(is_zero.cumprod(1).sum(1).max())
    if "context_latents" in conds or (window and (references or window.dim != 2)):
        raise InputError("a timeline cannot go with context latents, or with context windows over VACE's references")
    length = window.total_frames if window else x.shape[2] - references
    frames = window.get_tensor(torch.arange(length)[None], dim=1)[0] if window else torch.arange(length)
    before = references + (wan.ref_conv is not None and "reference_latent" in conds)  # Fun Control's
    after = conds["time_dim_concat"].shape[2] if "time_dim_concat" in conds else 0  # Phantom's
    return length, pad(frames, (before, after), value=-1)


def _timed(encoded: Any, length: int) -> tuple[EventCondition, Tensor]:
    """The events, stretched to fill `length` latent frames, and those frames' times [1,F]."""
    if (count := 4 * length - 3) == 1 and len(encoded.timeline.events) > 1:
        raise InputError("one frame cannot show several events: connect the Wan Timeline node's `length`")
    spans = torch.tensor([[event.weighted_span for event in encoded.timeline.scaled_to(count / encoded.fps).listed]])
    return encoded.captions._replace(spans=spans), torch.tensor(latent_frame_times(count, encoded.fps)).float()[None]


def _select(bound: BoundEvents, frames: Tensor, device: torch.device) -> BoundEvents:
    return BoundEvents(*(part.to(device) for part in (*bound[:2], *(part[:, frames] for part in bound[2:]))))
