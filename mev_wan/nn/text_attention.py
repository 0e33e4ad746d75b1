"""The training-free attention: each caption joins the text attention's softmax, under its event's bias."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mev_kernels import event_attention
from mev_wan.nn.attention import Keys
from mev_wan.nn.condition import BoundEvents

GROUP = 64  # the op pads its groups of keys to one length, so a long prompt goes in as several


class TimedText(NamedTuple):
    """A prompt and timed captions, for a cross-attention that has its own projections:

        text = TimedText.of(prompt, ReRoPE().bind(events, frame_times))
        attended = text.attend(q, text.keys(to_k(text.tokens), to_v(text.tokens)))

    That is softmax(q·[prompt's k, captions' k]/√d + [0, bias])·[prompt's v, captions' v]. With no captions it is the
    ordinary cross-attention. Any layer that treats each token by itself may be applied to `tokens`.
    """

    tokens: Tensor  # [B,R,C]: one row for the padding, the prompt's rows, and last the captions' E·S
    rows: Tensor  # [G,S]: where the tokens of each group of keys are
    lengths: Tensor  # [B,G]
    bias: Tensor  # [B,F,G], with F = 1 when there are no captions

    @classmethod
    def of(
        cls, prompt: Tensor, events: BoundEvents | None = None, mask: Tensor | None = None, trim: bool = True
    ) -> "TimedText":
        """For a prompt [B,K,C], of which bool `mask` [B,K] keeps some tokens, and events whose tokens are C wide.

        `trim` leaves the padding out of `tokens`, which saves projecting it, and waits once for the device.
        """
        kept = torch.ones_like(prompt[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        # Wan attends to its padding. n equal keys act as one key with a bias of log n, but would share one gradient.
        padding = kept & (prompt == prompt[:, -1:]).all(-1) & (not prompt.requires_grad)
        kept, order = (kept & ~padding).sort(dim=-1, descending=True, stable=True)
        counts, total = kept.sum(-1, keepdim=True), prompt.shape[1]
        if trim and not (torch.compiler.is_compiling() or prompt.requires_grad):  # no graph's shape follows its data
            total = min(total, max(2, int(counts.max())))
        tokens = torch.cat([prompt[:, -1:], prompt.take_along_dim(order[:, :total, None], 1)], 1)

        width = min(total, GROUP) if events is None else torch.sym_max(min(total, GROUP), events.tokens.shape[2])
        firsts = torch.arange(0, total, GROUP, device=prompt.device)
        starts, lengths = pad(firsts + 1, (1, 0)), pad((counts - firsts).clamp(0, GROUP), (1, 0), value=1)
        precise = torch.promote_types(prompt.dtype, torch.float32)
        bias = pad(padding.sum(-1, keepdim=True).to(precise).log(), (0, len(firsts)))[:, None]
        if events is not None:
            count, length = events.tokens.shape[1:3]
            starts = torch.cat([starts, tokens.shape[1] + length * torch.arange(count, device=prompt.device)])
            tokens = torch.cat([tokens, events.tokens.flatten(1, 2)], 1)
            lengths = torch.cat([lengths, events.lengths], 1)
            bias = torch.cat([bias.expand(-1, events.bias.shape[1], -1), events.bias], 2)
        rows = starts[:, None] + torch.arange(width, device=prompt.device)
        return cls(tokens, rows.clamp(max=tokens.shape[1] - 1), lengths, bias)

    def keys(self, k: Tensor, v: Tensor) -> Keys:
        """Group the projections [B,R,H,d] of `tokens`. They are the same at every denoising step."""
        return Keys(k[:, self.rows], v[:, self.rows])

    def attend(self, q: Tensor, keys: Keys, tokens_per_frame: int | None = None, token_offset: int = 0) -> Tensor:
        """[B,N,H,d] for frame-major queries of that shape. The other arguments place a slice, as in the op."""
        place: dict[str, Any] = {"tokens_per_frame": tokens_per_frame, "token_offset": token_offset}
        return event_attention(q, *keys, self.lengths, None, self.bias, **place if self.bias.shape[1] > 1 else {})

    def mark_varying_sizes(self) -> None:
        """Tell the compiler which sizes follow the prompt and the timeline, so that a new one compiles nothing."""
        for tensor, dimensions in ((self.tokens, [1]), (self.rows, [0, 1]), (self.lengths, [1]), (self.bias, [2])):
            torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
