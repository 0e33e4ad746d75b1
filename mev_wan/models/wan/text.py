"""The pipeline's text side: from prompts and timelines to what the transformer attends to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers import WanPipeline
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.models.sampling import Sampling
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.models.wan.context import Prompt
from mev_wan.nn import EventCondition
from mev_wan.timeline import Timeline, latent_frame_times

TEXTS_AT_ONCE = 32


class CutShort(NamedTuple):
    """A text of which the encoder reads only the start."""

    what: str  # "event 2", "the prompt", "the negative prompt" or "the flat prompt"
    text: str
    tokens: int
    read: int

    def __str__(self) -> str:
        return f"{self.what} ({self.text[:40]!r}…) is cut short: only {self.read} of its {self.tokens} tokens are read"


class TimelineEncoding(WanPipeline):
    flat = False  # the baseline: a timeline becomes one prompt that lists its events

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str], max_length: int, cut: dict[str, int] | None = None) -> list[Tensor]:
        """Stock's embedding of each text, without its padding: [length, C]. `cut` collects the token count of each
        text that is longer than `max_length`."""
        cleaned = {text: prompt_clean(text) for text in texts}
        # This call comes first: it also clears the truncation that the last one left on the backend tokenizer.
        token_ids = self.tokenizer(list(cleaned.values()), verbose=False).input_ids
        check_vocabulary(getattr(self.tokenizer, "backend_tokenizer", None), cleaned.values())
        counts = {text: min(len(ids), max_length) for text, ids in zip(cleaned, token_ids, strict=True)}
        if cut is not None:
            cut |= {text: len(ids) for text, ids in zip(cleaned, token_ids, strict=True) if len(ids) > max_length}
        by_length = sorted(counts, key=counts.__getitem__)
        embeddings: dict[str, Tensor] = {}
        for first in range(0, len(by_length), TEXTS_AT_ONCE):
            batch = by_length[first : first + TEXTS_AT_ONCE]
            # The encoder masks its padding, so padding only to the longest gives the same rows sooner.
            rows = self._get_t5_prompt_embeds(batch, max_sequence_length=counts[batch[-1]])
            embeddings |= {text: row[: counts[text]] for text, row in zip(batch, rows, strict=True)}
        return [embeddings[text] for text in texts]

    def encode_timelines(
        self, timelines: Sequence[Timeline], settings: Sampling, cut: dict[str, int] | None = None
    ) -> Prompt:
        """The prompts and events of timelines, each scaled to fill the video."""
        timelines = [timeline.scaled_to(settings.num_frames / settings.fps) for timeline in timelines]
        captions = [event.caption for timeline in timelines for event in timeline.events]
        length = settings.max_sequence_length
        embeddings = iter(self.encode_texts([*(timeline.prompt for timeline in timelines), *captions], length, cut))
        text = pad_texts([next(embeddings) for _ in timelines], length)
        events = EventCondition.from_captions(
            [[next(embeddings) for _ in timeline.events] for timeline in timelines],
            [[event.weighted_span for event in timeline.events] for timeline in timelines],
        )
        times = latent_frame_times(settings.num_frames, settings.fps, self.vae_scale_factor_temporal)
        frame_times = torch.tensor(times, dtype=torch.float32, device=text.device).expand(len(timelines), -1)
        return Prompt(text, events, frame_times, memo=None)

    def _encode(
        self,
        prompts: list[Any],
        negative_prompt: str | list[str],
        negative: Tensor | None,
        copies: int,
        settings: Sampling,
    ) -> tuple[Prompt | Tensor, Tensor | None, list[list[CutShort]]]:
        """What the conditional and the unconditional pass read for each video, and each prompt's texts that are cut."""
        batch, length = [item for item in prompts for _ in range(copies)], settings.max_sequence_length
        named = [self._named_texts(item) for item in prompts]
        cut: dict[str, int] = {}
        if negative is None and settings.guidance_scale > 1:
            texts = [negative_prompt] * len(prompts) if isinstance(negative_prompt, str) else negative_prompt
            if len(texts) != len(prompts):
                raise InputError(f"{len(texts)} negative prompts do not match {len(prompts)} prompts")
            negative = pad_texts(self.encode_texts(texts, length, cut), length)
            named = [own | {"the negative prompt": text} for own, text in zip(named, texts, strict=True)]
        if negative is not None:
            negative = negative.repeat_interleave(len(batch) // len(negative), 0)
        positive: Prompt | Tensor
        if isinstance(prompts[0], Timeline) and not self.flat:
            positive = self.encode_timelines(batch, settings, cut)
        else:
            texts = [item.flat_prompt() if isinstance(item, Timeline) else item for item in batch]
            positive = pad_texts(self.encode_texts(texts, length, cut), length)
        found = [
            [CutShort(what, text, cut[text], length) for what, text in own.items() if text in cut] for own in named
        ]
        return positive, negative, found

    def _named_texts(self, prompt: Timeline | str) -> dict[str, str]:
        if isinstance(prompt, str):
            return {"the prompt": prompt}
        if self.flat:
            return {"the flat prompt": prompt.flat_prompt()}
        return {"the prompt": prompt.prompt} | {f"event {n}": e.caption for n, e in enumerate(prompt.events, 1)}


def pad_texts(embeddings: Sequence[Tensor], length: int) -> Tensor:
    """[B, length, C], padded with the zero rows that Wan attends to."""
    return torch.stack([pad(rows, (0, 0, 0, length - len(rows))) for rows in embeddings])
