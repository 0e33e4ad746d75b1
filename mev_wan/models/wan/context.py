"""What one pass gives Wan's blocks. It is always an argument: kept on a module, it would give wrong gradients under
checkpointing, and other threads would see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_wan.models.wan.context_parallel import Shard
from mev_wan.models.wan.self_attention import Attend
from mev_wan.nn import BoundEvents, EventCondition, ReRoPE, TimedText
from mev_wan.nn.attention import Keys

# Stand-ins for a block's linear layers, by name, such as ones with LoRAs merged. Offload would move them if they were
# modules.
Linears = Mapping[str, Callable[[Tensor], Tensor]]


class BlockContext(NamedTuple):
    text: TimedText | Tensor  # a tensor goes through the block's own attention processor
    events: BoundEvents | None  # for the event branch
    text_keys: Keys | None = None  # this block's projections of the two, where a generation has kept them
    event_keys: Keys | None = None
    linears: Linears = {}  # noqa: RUF012 (it is only read)
    shard: Shard | None = None
    self_attention: Attend | None = None  # None is dense
    image: Tensor | None = None  # an image model's embedded picture

    @property
    def place(self) -> dict[str, Any]:
        """Where this rank's tokens lie among the frames, as `event_attention` takes it."""
        if self.shard is None:
            return {}
        return {"tokens_per_frame": self.shard.tokens_per_frame, "token_offset": self.shard.offset}

    def mark_varying_sizes(self) -> None:
        """Tell the compiler which sizes follow the prompt and the timeline, so that a new one compiles nothing."""
        for x in (*(self.text_keys or ()), *(self.event_keys or ())):
            torch._dynamo.maybe_mark_dynamic(x, [1, 2])
        for part in (self.text, self.events):
            if isinstance(part, TimedText | BoundEvents):
                part.mark_varying_sizes()


class Prompt(NamedTuple):
    """Text with its events. The transformer takes it in the text's place."""

    text: Tensor
    events: EventCondition | None = None
    frame_times: Tensor | None = None
    memo: dict[int, list[BlockContext]] | None = None  # filled by each model's first pass; None to keep nothing
    linears: Sequence[Linears] | None = None  # for each block, and last for the model's own layers
    binding: ReRoPE | None = None  # in the place of the default, for a model with no adapter

    def to(self, *args: Any, **kwargs: Any) -> "Prompt":
        """As `Tensor.to`, for the text. Without this, offload's hooks would copy the tuple, and its memo with it."""
        return self._replace(text=self.text.to(*args, **kwargs))
