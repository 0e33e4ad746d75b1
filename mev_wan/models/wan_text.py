"""The pipeline's text side: from prompts and timelines to what the transformer attends to."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import WanPipeline
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.models.sampling import Sampling
from mev_wan.models.text import check_vocabulary
from mev_wan.models.wan_context import Prompt
from mev_wan.nn import EventCondition
from mev_wan.timeline import Timeline, latent_frame_times

TEXTS_AT_ONCE = 32

logger = logging.getLogger(__name__)


class TimelineEncoding(WanPipeline):
    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str], max_length: int) -> list[Tensor]:
        """Stock's embedding of each text, without its padding: [length, C]."""
        cleaned = {text: prompt_clean(text) for text in texts}
        # This call comes first: it also clears the truncation that the last one left on the backend tokenizer.
        token_ids = self.tokenizer(list(cleaned.values()), verbose=False).input_ids
        check_vocabulary(getattr(self.tokenizer, "backend_tokenizer", None), cleaned.values())
        counts = {}
        for text, ids in zip(cleaned, token_ids, strict=True):
            counts[text] = min(len(ids), max_length)
            if len(ids) > max_length:
                logger.warning("Only %d of the %d tokens of %r… are read", max_length, len(ids), text[:60])
        by_length = sorted(counts, key=counts.__getitem__)
        embeddings: dict[str, Tensor] = {}
        for first in range(0, len(by_length), TEXTS_AT_ONCE):
            batch = by_length[first : first + TEXTS_AT_ONCE]
            # The encoder masks its padding, so padding only to the longest gives the same rows sooner.
            rows = self._get_t5_prompt_embeds(batch, max_sequence_length=counts[batch[-1]])
            embeddings |= {text: row[: counts[text]] for text, row in zip(batch, rows, strict=True)}
        return [embeddings[text] for text in texts]

    def encode_timelines(self, timelines: Sequence[Timeline], settings: Sampling) -> Prompt:
        """The prompts and events of timelines, each scaled to fill the video."""
        timelines = [timeline.scaled_to(settings.num_frames / settings.fps) for timeline in timelines]
        captions = [event.caption for timeline in timelines for event in timeline.events]
        length = settings.max_sequence_length
        embeddings = iter(self.encode_texts([*(timeline.prompt for timeline in timelines), *captions], length))
        text = pad_texts([next(embeddings) for _ in timelines], length)
        events = EventCondition.from_captions(
            [[next(embeddings) for _ in timeline.events] for timeline in timelines],
            [[(event.start, event.end) for event in timeline.events] for timeline in timelines],
        )
        times = latent_frame_times(settings.num_frames, settings.fps, self.vae_scale_factor_temporal)
        frame_times = torch.tensor(times, dtype=torch.float32, device=text.device).expand(len(timelines), -1)
        return Prompt(text, events, frame_times, memo=None)

    def _encode(
        self,
        prompts: list[Any],
        negative_prompt: str | list[str] | None,
        negative: Tensor | None,
        copies: int,
        settings: Sampling,
    ) -> tuple[Prompt | Tensor, Tensor | None]:
        """What the conditional and the unconditional pass read, for each video of the batch."""
        batch, length = [item for item in prompts for _ in range(copies)], settings.max_sequence_length
        if negative is None and settings.guidance_scale > 1:
            texts = negative_prompt or ""
            texts = [texts] * len(prompts) if isinstance(texts, str) else texts
            if len(texts) != len(prompts):
                raise InputError(f"{len(texts)} negative prompts do not match {len(prompts)} prompts")
            negative = pad_texts(self.encode_texts(texts, length), length)
        elif negative is not None and negative_prompt is not None:
            raise InputError("give negative_prompt or negative_prompt_embeds, not both")
        if negative is not None:
            negative = negative.repeat_interleave(len(batch) // len(negative), 0)
        if isinstance(prompts[0], Timeline):
            return self.encode_timelines(batch, settings), negative
        return pad_texts(self.encode_texts(batch, length), length), negative


def pad_texts(embeddings: Sequence[Tensor], length: int) -> Tensor:
    """[B, length, C], padded with the zero rows that Wan attends to."""
    return torch.stack([pad(rows, (0, 0, 0, length - len(rows))) for rows in embeddings])
