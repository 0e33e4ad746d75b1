"""The path of one call's videos: encode the text, denoise, and decode piece by piece."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mev_wan.models.request import Request
from mev_wan.models.sampling import timing_remarks
from mev_wan.models.sharing import taking_turns
from mev_wan.models.vae import choose_decoder, to_frames, to_pixels
from mev_wan.models.wan.conditioning import FrameConditioning
from mev_wan.models.wan.denoising import LoopOptions, denoise
from mev_wan.models.wan.self_attention import choose_self_attention
from mev_wan.models.wan.text import TextOptions
from mev_wan.timeline import latent_frame_times

Item = TypeVar("Item")

logger = logging.getLogger(__name__)


class Videos:
    """A request's videos, which are denoised when they are read. `labels` name the prompts in messages."""

    def __init__(
        self,
        pipe: Any,
        request: Request,
        loop: LoopOptions,
        text: TextOptions = TextOptions(),  # noqa: B008 (it is immutable)
        labels: Sequence[str] | None = None,
        step_done: Callable[[], object] = lambda: None,
    ) -> None:
        self.pipe, self.request, self.loop, self.step_done = pipe, request, loop, step_done
        sampling, method = request.settings.sampling, request.settings.method
        with taking_turns(pipe):
            self.prompts, self.cut_short = pipe.encode_request(request, text)
        for number, (prompt, cut) in enumerate(zip(request.prompts, self.cut_short, strict=True), 1):
            timed = self.prompts[0].events is not None
            for remark in (*(timing_remarks(prompt, sampling, pipe.vae_scale_factor_temporal) if timed else ()), *cut):
                logger.warning("%s: %s", labels[number - 1] if labels else f"prompt {number}", remark)
        self.decoder = None if pipe.vae is None else choose_decoder(pipe.vae, method.vae_tiling)
        binding = "adapter" if pipe.experts[0].config.event_preset else "training-free"
        self._method = {"preset": method.preset, "binding": "flat" if self.prompts[0].events is None else binding}

    @property
    def method(self) -> dict[str, Any]:
        """How the videos were made. Ask once they have been read, since a decoder may have had to save memory."""
        return self._method | (self.decoder.describe() if self.decoder else {})

    def latents(self) -> Tensor:
        """With a video to start from, only the excerpt's."""
        pipe, (_, settings, _, splice), denoised = self.pipe, self.request, self.request.denoised
        times = latent_frame_times(denoised.num_frames, denoised.fps, pipe.vae_scale_factor_temporal)
        prompt, *negative = self.prompts
        if splice is not None and prompt.events is not None:
            moved = torch.tensor(times + splice.excerpt.start / denoised.fps).to(prompt.text.device, torch.float32)
            prompt = prompt._replace(frame_times=moved.expand(len(prompt.text), -1))
        attention, described = choose_self_attention(settings, len(times), prompt.events, prompt.frame_times)
        self._method = described | self._method
        with taking_turns(pipe):
            try:
                conditioning = FrameConditioning.of(pipe, self.request)
                return denoise(
                    pipe,
                    [prompt, *negative],
                    denoised,
                    settings.method,
                    conditioning,
                    attention,
                    self.loop,
                    self.step_done,
                )
            finally:
                pipe.maybe_free_model_hooks()  # it also resets step caches

    def pixels(self) -> Tensor:
        """[B,3,T,H,W] in [−1, 1], not rounded to bytes unless some frames are copied from a video."""
        if self.request.splice is None:
            return torch.cat(list(self._decoded(self.latents())), 2)
        return to_pixels(np.stack([np.concatenate(list(video)) for video in self.each()]))

    def each(self) -> list[Iterator[np.ndarray]]:
        """Each video as uint8 [t,H,W,3] pieces. A single one is decoded as it is read, in flat memory."""
        latents, splice = self.latents(), self.request.splice
        pieces: Iterator[np.ndarray] = map(to_frames, self._decoded(latents))
        videos: list[Iterator[np.ndarray]] = [
            (piece[0] for piece in (one_ahead(pieces) if latents.is_cuda else pieces))
        ]
        if len(latents) > 1:
            videos = [iter([video]) for video in np.concatenate(list(pieces), 1)]
        return videos if splice is None else [splice.whole_take(video) for video in videos]

    def _decoded(self, latents: Tensor) -> Iterator[Tensor]:
        """Other threads get their turn between pieces."""
        assert self.decoder is not None
        pieces = self.decoder.pieces(latents)
        while True:
            with taking_turns(self.pipe):
                if (piece := next(pieces, None)) is None:
                    return self.pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card
            yield piece


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item in another thread, so that the GPU decodes while the reader encodes a file."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
