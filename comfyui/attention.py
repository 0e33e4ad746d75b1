"""What replaces the attentions of ComfyUI's Wan. Each finds its layer in the pass, as ComfyUI may reload the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mev_kernels.window import dense_attention
from mev_wan.nn import BoundEvents, LowRankEventAttention, TimedText

PASS = "mev_wan_pass"


@dataclass
class Pass:
    wan: Any
    adapter: Any
    window: Any = None
    text: TimedText | None = None  # None in a pass with no events
    events: BoundEvents | None = None  # bound for the branch
    rows: int = 0  # at the context's end: the text's tokens, of which the captions' are the last
    full_rank: Callable[[Tensor], Tensor] | None = None  # the branch that follows the latest text attention


@torch.compiler.disable
def attend_to_text(block: str, x: Tensor, context: Tensor, **keywords: Any) -> Tensor:
    run = keywords["transformer_options"][PASS]
    layer = run.wan.get_submodule(block).cross_attn
    if run.text is None:
        return type(layer).forward(layer, x, context, **keywords)

    def heads(*rows: Tensor) -> list[Tensor]:
        return [part.unflatten(-1, (layer.num_heads, -1)) for part in rows]

    context, text = context[:, : -run.rows], context[:, -run.rows :]
    q, k, v = heads(layer.norm_q(layer.q(x)), layer.norm_k(layer.k(text)), layer.v(text))
    attended = run.text.attend(q, run.text.keys(k, v))

    def captions(rows: Tensor) -> Tensor:
        count, length = run.events.tokens.shape[1:3]
        return rows[:, -count * length :].unflatten(1, (count, length))

    branch, run.full_rank = run.adapter and run.adapter.branch(block, q), None
    if isinstance(branch, LowRankEventAttention):
        attended = branch(q, attended, branch.project(captions(k), captions(v)), run.events)
    elif branch is not None:
        run.full_rank = partial(branch, events=run.events._replace(tokens=captions(text)))
    if hasattr(layer, "k_img"):
        image = context[:, : keywords["context_img_len"]]  # with no CLIP image, ComfyUI reads the prompt here
        attended = attended + dense_attention(q, *heads(layer.norm_k_img(layer.k_img(image)), layer.v_img(image)))
    return layer.o(attended.flatten(2))


@torch.compiler.disable
def add_full_rank_branch(given: dict[str, Any]) -> Tensor:
    branch = given["transformer_options"][PASS].full_rank
    return given["x"] if branch is None else given["x"] + branch(given["x"])


@torch.compiler.disable
def attend_in_window(block: str, x: Tensor, freqs: Tensor, transformer_options: dict[str, Any]) -> Tensor:
    """ComfyUI's self-attention, on whichever back end the workflow has chosen, over one window at a time."""
    run, chosen = transformer_options[PASS], transformer_options.get("optimized_attention_override")

    def windowed(attend: Callable[..., Tensor], *qkv: Tensor, heads: int, **keywords: Any) -> Tensor:
        def dense(*parts: Tensor) -> Tensor:
            rows = (part.flatten(2) for part in parts)
            return (partial(chosen, attend) if chosen else attend)(*rows, heads=heads, **keywords)

        return run.window.attend(*(part.unflatten(-1, (heads, -1)) for part in qkv), dense).flatten(2)

    layer, override = run.wan.get_submodule(block).self_attn, {"optimized_attention_override": windowed}
    return type(layer).forward(layer, x, freqs, transformer_options | (override if run.window else {}))
