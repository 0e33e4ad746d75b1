"""What Wan's blocks attend to. It is always an argument: kept on a module, it would give wrong gradients under
checkpointing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mev_kernels.window import WindowPlan
from mev_wan.models.wan.context_parallel import Shard
from mev_wan.nn import BoundEvents, EventCondition
from mev_wan.nn.attention import Keys


class TextGroups(NamedTuple):
    """The keys of Wan's text attention as G groups for `event_attention`: the prompt, its padding, and any captions."""

    tokens: Tensor  # [B,R,C], all groups end to end, so that each row is projected once
    rows: Tensor  # [G,S], where each group's tokens are
    lengths: Tensor  # [B,G]
    bias: Tensor  # [B,F,G], with F = 1 when there are no captions


class BlockContext(NamedTuple):
    text: TextGroups | Tensor  # a tensor goes through the block's own attention processor
    events: BoundEvents | None  # for the event branch
    text_keys: Keys | None = None  # this block's projections of the two, where a generation has kept them
    event_keys: Keys | None = None
    shard: Shard | None = None
    window: WindowPlan | None = None
    image: Tensor | None = None  # an image model's embedded picture

    @property
    def place(self) -> dict[str, Any]:
        """Where this rank's tokens lie among the frames, as `event_attention` takes it."""
        if self.shard is None:
            return {}
        return {"tokens_per_frame": self.shard.tokens_per_frame, "token_offset": self.shard.offset}


class Prompt(NamedTuple):
    """Text with its events, in the place of `prompt_embeds`: stock's loop then gives each pass its own."""

    text: Tensor
    events: EventCondition | None
    frame_times: Tensor | None
    memo: dict[int, list[BlockContext]] | None  # filled by each model's first pass; None to keep nothing

    @property
    def shape(self) -> torch.Size:
        return self.text.shape

    def to(self, *args: Any, **kwargs: Any) -> "Prompt":
        """As `Tensor.to`, for the text. The model brings the rest along."""
        return self._replace(text=self.text.to(*args, **kwargs))


def collapse_padding(text: Tensor) -> TextGroups:
    """Wan pads text [B,S,C] with zero rows and attends to them. n equal keys act as one key with a bias of log n."""
    total = text.shape[1]
    is_text = text.any(-1) | text.requires_grad  # each row of learned text has a gradient of its own
    lengths = (is_text * torch.arange(1, total + 1, device=text.device)).amax(1)
    # Inside a compiled graph the shape cannot follow the data, so there only the attention skips the padding.
    kept = total if torch.compiler.is_compiling() or text.requires_grad else min(total, max(2, int(lengths.max())))
    tokens = torch.cat([text[:, :kept], torch.zeros_like(text[:, :1])], 1)
    prompt_rows, ones = torch.arange(kept, device=text.device), torch.ones_like(lengths)
    bias = torch.stack([ones, total - lengths], 1).to(torch.promote_types(text.dtype, torch.float32)).log()
    rows = torch.stack([prompt_rows, torch.full_like(prompt_rows, kept)])
    return TextGroups(tokens, rows, torch.stack([lengths, ones], 1), bias[:, None])


def with_captions(text: TextGroups, events: BoundEvents) -> TextGroups:
    """Each caption joins the prompt's softmax, under its event's bias. This binds events with no training."""
    _, count, length, _ = events.tokens.shape
    rows = text.tokens.shape[1] + torch.arange(count * length, device=text.rows.device).view(count, length)
    width = max(length, text.rows.shape[1])
    return TextGroups(
        torch.cat([text.tokens, events.tokens.flatten(1, 2)], 1),
        torch.cat([pad(group, (0, width - group.shape[1])) for group in (text.rows, rows)]),
        torch.cat([text.lengths, events.lengths], 1),
        torch.cat([text.bias.expand(-1, events.bias.shape[1], -1), events.bias], 2),
    )


def mark_varying_sizes(context: BlockContext) -> None:
    """Tell the compiler which sizes follow the prompt and the timeline, so that a new one compiles nothing."""
    text, events, text_keys, event_keys, *_ = context
    varying: list[tuple[Tensor, tuple[int, ...]]] = [(x, (1, 2)) for x in (*(text_keys or ()), *(event_keys or ()))]
    if isinstance(text, TextGroups):
        varying += [(text.tokens, (1,)), (text.rows, (0, 1)), (text.lengths, (1,)), (text.bias, (2,))]
    if events is not None:
        events.mark_varying_sizes()
    for tensor, dimensions in varying:
        torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))
