"""Timelines and texts of realistic length, with random contents."""

from itertools import accumulate, cycle, islice, pairwise

import torch
from torch import Tensor

from mev_kernels.event.reference import Problem
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.models.sampling import Sampling
from mev_wan.nn import EventCondition, ReRoPE
from mev_wan.timeline import Event, Timeline, latent_frame_times

FPS, TEXT_LENGTH = Sampling().fps, Sampling().max_sequence_length
PROMPT_TOKENS = 30
# MEV's captions run from 25 to 60 tokens. A fixed cycle gives 5 events and 21 the same mean length.
CAPTION_TOKENS = (42, 25, 60, 34, 51)
RELATIVE_DURATIONS = (1.0, 0.8, 1.3, 0.9, 1.1, 0.7, 1.2)
WORDS = [f"w{index}" for index in range(1000)]


def sentence(tokens: int, first_word: int = 0) -> str:
    """`tokens` long with its end token. Vary `first_word`, since the pipeline encodes a repeated text only once."""
    return " ".join(islice(cycle(WORDS), first_word, first_word + tokens - 1))


def timeline(trial: Trial) -> Timeline:
    """Back-to-back events of unequal durations, which fill the video."""
    edges = accumulate(islice(cycle(RELATIVE_DURATIONS), trial.events), initial=0.0)
    spans = zip(pairwise(edges), cycle(CAPTION_TOKENS))
    events = [Event(sentence(tokens, index), *span) for index, (span, tokens) in enumerate(spans)]
    return Timeline(sentence(PROMPT_TOKENS), events).scaled_to(trial.frames / FPS)


def event_condition(trial: Trial, rig: Rig, width: int) -> EventCondition:
    events = timeline(trial).events
    captions = [rig.randn(len(event.caption.split()) + 1, width) for event in events]
    return EventCondition.from_captions([captions], [[(event.start, event.end) for event in events]])


def frame_times(trial: Trial, rig: Rig) -> Tensor:
    return torch.tensor(latent_frame_times(trial.frames, FPS), dtype=torch.float32, device=rig.device)[None]


def op_problem(trial: Trial, rig: Rig) -> Problem:
    heads = rig.widths.heads, rig.widths.head_dim
    events = ReRoPE().bind(event_condition(trial, rig, rig.widths.dim), frame_times(trial, rig))
    q, k = rig.randn(1, trial.tokens, *heads), events.tokens.unflatten(-1, heads)
    return Problem(q, k, torch.randn_like(k), events.lengths, events.offset, events.bias, trial.tokens_per_frame, 0)


def padded_text(rig: Rig, tokens: int = PROMPT_TOKENS) -> Tensor:
    text = rig.randn(1, TEXT_LENGTH, rig.widths.text)
    text[:, tokens:] = 0
    return text


def latents(trial: Trial, rig: Rig) -> Tensor:
    return rig.randn(1, 16, trial.latent_frames, trial.height // 8, trial.width // 8)
