"""A batch to train on, and how samples become one."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from mev_wan.errors import InputError
from mev_wan.nn import EventCondition


class Keyframes(NamedTuple):
    """Pictures for a batch to pass through. All of its samples have theirs at the same places."""

    latents: Tensor  # [B,C,K,H,W], each picture encoded alone; K may be 0
    positions: list[float]  # among the latent frames
    times: Tensor  # seconds [B,K]


class EventBatch:
    """What `EventFlowMatching` trains on. A dict of these arguments does as well, or a tuple of the first few.

    It is not a tuple or a dataclass, because Lightning's half precisions would cast the times in those to 16 bits.
    """

    def __init__(
        self,
        latents: Tensor,  # [B,C,F,H,W], normalised as the transformer takes them
        text: Tensor | None,  # [B,S,C]; None for a model of your own that takes no prompt
        events: EventCondition | None,
        frame_times: Tensor,  # seconds [B,F]
        text_mask: Tensor | None = None,  # [B,S], for a host that takes one
        empty_text: Tensor | None = None,  # [1,S,C], which replaces a dropped prompt; without it only events drop
        empty_text_mask: Tensor | None = None,  # [1,S]
        seed: int | None = None,  # of the noise; None draws from torch's own generator
        counts: bool = True,  # False: a repeat that evens out the ranks, and is left out of the validation loss
        keyframes: tuple[Tensor, list[float], Tensor] | None = None,  # `Keyframes`; without them, none are learned
        **more: Any,  # for the host's own `forward`, such as HunyuanVideo's `pooled_projections`
    ) -> None:
        self.latents, self.text, self.events, self.frame_times = latents, text, events, frame_times
        self.text_mask, self.empty_text, self.empty_text_mask = text_mask, empty_text, empty_text_mask
        self.seed, self.counts, self.keyframes, self.more = seed, counts, keyframes and Keyframes(*keyframes), more
        if frame_times.element_size() < 4:
            raise InputError("frame_times are too coarse in 16 bits: if Lightning cast them, give it an EventBatch")

    @classmethod
    def of(cls, batch: Any) -> "EventBatch":
        return batch if isinstance(batch, cls) else cls(**batch) if isinstance(batch, Mapping) else cls(*batch)

    @classmethod
    def collate(cls, samples: Sequence[Any]) -> "EventBatch":
        """A DataLoader's `collate_fn`. Each sample is one clip's arguments, without the batch's dimension.

        Events and texts are padded. `events` may be None, or come from `EventCondition.from_captions` for one clip.
        """
        clips = [cls.of(sample) for sample in samples]
        first, pinned = clips[0], [clip.keyframes for clip in clips if clip.keyframes]
        if len(shapes := {tuple(clip.latents.shape) for clip in clips}) > 1 or first.latents.ndim != 4:
            raise InputError(f"a batch's samples need latents of one shape [C,F,H,W], not {sorted(shapes)}")
        if len({clip.text is None for clip in clips}) > 1:
            raise InputError("only some of a batch's samples have a `text`; give the others the empty prompt's")
        if len({clip.keyframes and tuple(clip.keyframes.positions) for clip in clips}) > 1:
            raise InputError("keyframes lengthen the sequence, so a batch's samples need them at the same positions")
        fields: dict[str, Any] = default_collate(
            [{"latents": c.latents, "frame_times": c.frame_times} | c.more for c in clips]
        )
        captions, spans = zip(*(_events(clip.events) for clip in clips), strict=True)
        fields |= {"text": None, "events": EventCondition.from_captions(captions, spans) if any(captions) else None}
        if first.text is not None:
            empty = [] if first.empty_text is None else [_texts(first.empty_text, first.empty_text_mask)]
            texts = [*(_texts(clip.text, clip.text_mask) for clip in clips), *empty]
            for name, rows in zip(("text", "text_mask"), zip(*texts, strict=True), strict=True):
                padded = pad_sequence(list(rows), batch_first=True)
                fields |= {name: padded[: len(clips)], f"empty_{name}": padded[-1:] if empty else None}
        if pinned:
            latents, positions, times = zip(*pinned, strict=True)
            fields["keyframes"] = torch.stack(latents), positions[0], torch.stack(times)
        return cls(seed=first.seed, **fields)

    def to(self, device: torch.device | str, **_: Any) -> "EventBatch":
        moved = copy(self)
        vars(moved).update(move_data_to_device(vars(self), device))
        return moved

    def pin_memory(self) -> "EventBatch":
        vars(self).update({name: x.pin_memory() for name, x in vars(self).items() if isinstance(x, Tensor)})
        return self


def _texts(text: Any, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """One text [S,C] and its mask [S]."""
    text = text.flatten(0, -2)
    return text, text.new_ones(len(text), dtype=torch.bool) if mask is None else mask.flatten().bool()


def _events(events: EventCondition | None) -> tuple[list[Tensor], list[list[float]]]:
    """One sample's captions and spans, without their padding."""
    each = zip(*(x[0] if events.tokens.ndim == 4 else x for x in events), strict=True) if events else ()
    found = [(tokens[mask.bool()], span.tolist()) for tokens, mask, span in each if mask.any()]
    return [caption for caption, _ in found], [span for _, span in found]
