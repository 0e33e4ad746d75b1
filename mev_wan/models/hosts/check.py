"""A trial of a host's description on a tiny input. A wrong one gets a message that names the field."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.branch import new_branch
from mev_wan.models.adapters.weights import adapter_of
from mev_wan.models.hosts.descriptions import BUILT_IN, Host, frames_a_patch, host_of
from mev_wan.models.hosts.passes import TEXT, accepting_events
from mev_wan.nn import EventCondition

FRAMES, SIDE = 3, 4  # frames of tokens, and the latents' height and width
_TEXT_WIDTHS = ("text_dim", "caption_channels", "text_embed_dim", "cross_attention_dim")
_FACTORISED = "for a model that attends over space and time separately, use mev_wan.nn's layer directly"
_tried: WeakSet[Host] = WeakSet(BUILT_IN)  # the test suite checks the built-in hosts


def tried_host(transformer: nn.Module) -> Host:
    if (host := host_of(transformer)) not in _tried:
        check_host(transformer, host)
        _tried.add(host)
    return host


@torch.no_grad()
def check_host(transformer: nn.Module, host: Host | None = None) -> None:
    """Raise an `InputError` that names the wrong field, unless events would reach the right frames of this model.

    `host` is by default the registered description. The model and the random state stay as they were.
    """
    model: Any = unwrap_module(transformer)
    host = host or host_of(model)
    _check_names(model, host)
    with _blaming("arguments", f"{type(model).__name__} does not run on a tiny input in Host.layout {host.layout}"):
        arguments, changed = _tiny_inputs(model, host)
        passes = _blocks_at_work(model, host, arguments)
        moved = _blocks_at_work(model, host, changed)[0][0]
    frames, batch = FRAMES * frames_a_patch(model), len(arguments[TEXT])
    with _blaming("latent_frames", "it fails on the model's arguments"):
        counted = host.frames_in(arguments)
    _expect(counted == frames, "latent_frames", f"it gives {counted} for {frames} latent frames")

    tokens = passes[0][0]
    is_video = tokens.ndim == 3 and len(tokens) == batch and tokens.shape[1] % FRAMES == 0
    _expect(is_video, "blocks", f"they take {list(tokens.shape)}, not the video's tokens [B, F·P, D]; {_FACTORISED}")
    reached = (moved != tokens).unflatten(1, (FRAMES, -1)).flatten(2).any(2).any(0).tolist()
    _expect(reached == [False] * (FRAMES - 1) + [True], "blocks", "their tokens are not in the order of the frames")
    _expect(all(out.shape == tokens.shape for _, out in passes), "blocks", "they must return the video's tokens first")

    text = arguments[TEXT]
    events = EventCondition.from_captions([[rows] for rows in text], [[(0, 1)]] * batch)
    times = torch.full((batch, frames), 0.5, device=text.device)
    if host.has_text_attention(model):
        _check_text_attention(model, host, arguments | {"events": events, "frame_times": times}, passes[0][1])
    if host.start_from or not host.has_text_attention(model):
        _check_full_rank_branch(model, host, tokens, events, times[:, :FRAMES])


def _check_names(model: Any, host: Host) -> None:
    kind = type(model).__name__
    _expect(isinstance(model, host.model), "model", f"this is a {kind}, not a {host.model.__name__}")
    with _blaming("fps", "it fails on the model's config"):
        _expect(host.rate(model.config) > 0, "fps", "give the model's frames a second")
    _expect(host.layout in ("BCFHW", "BFCHW", "tokens"), "layout", 'choose "BCFHW", "BFCHW" or "tokens"')
    _expect(host.flow in ("1000", "unit", "reversed", None), "flow", 'choose "1000", "unit", "reversed" or None')
    lists = host.block_lists(model)
    _expect(bool(lists), "blocks", f"name the lists of blocks in {kind}")
    for name in lists:
        blocks = getattr(model, name, None)
        _expect(isinstance(blocks, nn.ModuleList) and len(blocks) > 0, "blocks", f"{kind} has no list of blocks {name}")
    _expect(host.control_blocks in (None, *lists), "control_blocks", f"it is not among {', '.join(lists)}")
    for key in host.shape_keys:
        _expect(isinstance(model.config.get(key), int), "shape_keys", f"{key} is not an integer in the config")
    layers = [f".{name}" for name, _ in model.named_modules()]
    targets = tuple(f".{target}" for target in host.lora_targets)
    _expect(any(name.endswith(targets) for name in layers), "lora_targets", "no layer's name ends in one of them")
    if host.norm_before_text is not None:
        has_norm = all(hasattr(block, host.norm_before_text) for block in host.all_blocks(model))
        _expect(has_norm, "norm_before_text", f"a block has no {host.norm_before_text}")
    if host.text_projection is not None:
        _expect(f".{host.text_projection}" in layers, "text_projection", f"{kind} has no {host.text_projection}")
    else:
        cause = f"not all of Host.blocks ({', '.join(lists)}) have {host.text_attention}"
        advice = f"For joint attention, set Host.text_projection instead; {_FACTORISED}"
        _expect(host.has_text_attention(model), "text_attention", f"{cause}. {advice}")


def _tiny_inputs(model: Any, host: Host) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments for two random videos, and the same with another last frame."""
    config, random = model.config, torch.Generator().manual_seed(0)
    device = "cpu" if model.device.type == "meta" else model.device
    dtype = next(layer.weight.dtype for layer in host.all_blocks(model)[0].modules() if isinstance(layer, nn.Linear))

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device, dtype if dtype.itemsize > 1 else model.dtype)

    patch = frames_a_patch(model)
    latents = draw(2, config.in_channels, FRAMES * patch, SIDE, SIDE)
    changed = torch.cat([latents[:, :, :-patch], -latents[:, :, -patch:]], 2)
    width = next(config[key] for key in _TEXT_WIDTHS if config.get(key))
    if config.get("use_crossattn_projection"):  # Cosmos 2.5 projects its encoder's states first
        width = config.crossattn_proj_in_channels
    has_image = bool(config.get("image_dim"))  # Wan's image models read exactly 512 text tokens
    text = draw(2, 512 if has_image else config.get("max_text_seq_length", 5), width)
    more = {"encoder_hidden_states_image": draw(2, 3, config.image_dim)} if has_image else {}
    if "pooled_projections" in type(model).forward.__annotations__:
        more["pooled_projections"] = draw(2, config.pooled_projection_dim)
    timestep = torch.full((2,), 500.0, device=device)
    first, second = (more | host.call_arguments(model, x, timestep, text, None) for x in (latents, changed))
    return first, second


def _blocks_at_work(model: Any, host: Host, arguments: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """The tokens that each block takes and returns in one pass, in the order in which they run."""
    seen = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        seen.append((args[0] if args else kwargs["hidden_states"], output[0] if isinstance(output, tuple) else output))

    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        for block in host.adapted_blocks(model):
            stack.enter_context(block.register_forward_hook(record, with_kwargs=True))
        model(**arguments)
    _expect(bool(seen), "blocks", "the model's pass never calls them")
    return seen


def _check_text_attention(model: Any, host: Host, arguments: dict[str, Any], expected: Tensor) -> None:
    """Duplicating every key leaves a softmax unchanged, so a caption that repeats the text must change nothing."""
    if adapter_of(model) is not None:  # an adapter is meant to change the result
        return
    other = arguments["events"]._replace(tokens=-arguments["events"].tokens)
    with _blaming("text_attention", "a pass with events fails"), accepting_events(model, host):
        same, moved = (_blocks_at_work(model, host, x)[0][1] for x in (arguments, arguments | {"events": other}))
    error, change = (float((x.float() - expected.float()).norm()) for x in (same, moved))
    _expect(change > 0, "text_attention", "the captions change nothing")
    rounding = 4 * torch.finfo(expected.dtype).eps * float(expected.float().norm())
    _expect(error <= 0.01 * change + rounding, "text_attention", "it does more to its text than to_k, norm_k, to_v")


def _check_full_rank_branch(model: Any, host: Host, tokens: Tensor, events: EventCondition, times: Tensor) -> None:
    for name in host.block_lists(model):
        with _blaming("start_from", "its layers do not make an attention"), torch.random.fork_rng(devices=[]):
            branch = new_branch(getattr(model, name)[0], None, model.config, host.text_attention, host.start_from)
        if not (host.has_text_attention(model) or branch.gate.is_meta):
            with _blaming("text_projection", "the branch cannot read what it makes of the text"):
                embedded = model.get_submodule(host.text_projection)(events.tokens)
                branch.to(tokens.device)(tokens, events._replace(tokens=embedded), times)


def _expect(holds: bool, field: str, otherwise: str) -> None:
    if not holds:
        raise InputError(f"Host.{field}: {otherwise}")


@contextmanager
def _blaming(field: str, what: str) -> Iterator[None]:
    """Reports any error as a fault in `field`, since the host's code may raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) and str(error).startswith("Host."):
            raise
        raise InputError(f"Host.{field}: {what} ({type(error).__name__}: {error})") from error
