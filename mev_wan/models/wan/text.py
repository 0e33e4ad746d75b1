"""The pipeline's text side: from prompts and timelines to what the transformer attends to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from diffusers import WanPipeline
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor
from torch.nn.functional import pad

from mev_wan.errors import InputError
from mev_wan.models.request import Request
from mev_wan.models.sampling import Sampling
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.denoising import CallOptions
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
    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str], max_length: int) -> list[Tensor]:
        """diffusers' embedding of each text, without its padding: [length, C]."""
        # Counting comes first: it also clears the truncation that the last call left on the backend tokenizer.
        counts = {text: min(self._count_tokens(text), max_length) for text in dict.fromkeys(texts)}
        check_vocabulary(getattr(self.tokenizer, "backend_tokenizer", None), map(prompt_clean, texts))
        by_length = sorted(counts, key=counts.__getitem__)
        embeddings: dict[str, Tensor] = {}
        for first in range(0, len(by_length), TEXTS_AT_ONCE):
            batch = by_length[first : first + TEXTS_AT_ONCE]
            # The encoder masks its padding, so padding only to the longest gives the same rows sooner.
            rows = self._get_t5_prompt_embeds(batch, max_sequence_length=counts[batch[-1]])
            embeddings |= {text: row[: counts[text]] for text, row in zip(batch, rows, strict=True)}
        return [embeddings[text] for text in texts]

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer(prompt_clean(text), verbose=False).input_ids)

    def encode_timelines(self, timelines: Sequence[Timeline], settings: Sampling) -> Prompt:
        """The prompts and events of timelines, each scaled to fill the video."""
        timelines = [timeline.scaled_to(settings.num_frames / settings.fps) for timeline in timelines]
        captions = [event.caption for timeline in timelines for event in timeline.events]
        length = settings.max_sequence_length
        embeddings = iter(self.encode_texts([*(timeline.prompt for timeline in timelines), *captions], length))
        text = pad_texts([next(embeddings) for _ in timelines], length)
        events = EventCondition.from_captions(
            [[next(embeddings) for _ in timeline.events] for timeline in timelines],
            [[event.weighted_span for event in timeline.events] for timeline in timelines],
        )
        times = latent_frame_times(settings.num_frames, settings.fps, self.vae_scale_factor_temporal)
        frame_times = torch.tensor(times, dtype=torch.float32, device=text.device).expand(len(timelines), -1)
        return Prompt(text, events, frame_times)

    def encode_request(self, request: Request, options: CallOptions) -> tuple[list[Prompt], list[list[CutShort]]]:
        """The conditional pass's prompt and any unconditional one, and for each prompt the texts that are cut short."""
        sampling, flat, copies = request.settings.sampling, request.settings.method.flat, options.num_videos_per_prompt
        batch, length = [item for item in request.prompts for _ in range(copies)], sampling.max_sequence_length
        named = [_named_texts(item, flat) for item in request.prompts]
        if (embeds := options.prompt_embeds) is not None:
            prompts = [embeds if isinstance(embeds, Prompt) else Prompt(embeds.repeat_interleave(copies, 0))]
        elif request.timelines and not flat:
            prompts = [self.encode_timelines(batch, sampling)]
        else:
            texts = [item.flat_prompt() if isinstance(item, Timeline) else item for item in batch]
            prompts = [Prompt(pad_texts(self.encode_texts(texts, length), length))]
        videos, negative = len(prompts[0].text), options.negative_prompt_embeds
        if negative is None and sampling.guidance_scale > 1:
            given = sampling.negative_prompt if options.negative_prompt is None else options.negative_prompt
            texts = [given] * (videos // copies) if isinstance(given, str) else given
            if len(texts) != videos // copies:
                raise InputError(f"{len(texts)} negative prompts do not match {videos // copies} prompts")
            negative = pad_texts(self.encode_texts(texts, length), length)
            named = [own | {"the negative prompt": text} for own, text in zip(named, texts, strict=False)]
        if negative is not None:
            prompts.append(Prompt(negative.repeat_interleave(videos // len(negative), 0)))
        counted = ([CutShort(what, t, self._count_tokens(t), length) for what, t in own.items()] for own in named)
        return prompts, [[text for text in own if text.tokens > length] for own in counted]


def _named_texts(prompt: Timeline | str, flat: bool) -> dict[str, str]:
    if isinstance(prompt, str):
        return {"the prompt": prompt}
    if flat:
        return {"the flat prompt": prompt.flat_prompt()}
    return {"the prompt": prompt.prompt} | {f"event {n}": e.caption for n, e in enumerate(prompt.listed, 1)}


def pad_texts(embeddings: Sequence[Tensor], length: int) -> Tensor:
    """[B, length, C], padded with the zero rows that Wan attends to."""
    return torch.stack([pad(rows, (0, 0, 0, length - len(rows))) for rows in embeddings])
