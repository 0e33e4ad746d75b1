"""The path of one call's videos: encode the text, and then for each piece, denoise it and decode it."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mev_wan.data.video.stills import read_picture
from mev_wan.models.pieces import Kept, Piece
from mev_wan.models.request import Request
from mev_wan.models.sampling import timing_remarks
from mev_wan.models.sharing import taking_turns
from mev_wan.models.vae import choose_decoder, to_frames, to_pixels
from mev_wan.models.wan.conditioning import Shown, conditioning_for, fit_reference
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.denoising import CallOptions, Denoiser
from mev_wan.models.wan.float8 import check_float8
from mev_wan.nn import EventCondition
from mev_wan.nn.bindings import make_binding

MANY_EVENTS = 32  # past this, a piece gets only the events that can reach it

logger = logging.getLogger(__name__)


class Videos:
    """A request's videos, which are denoised when they are read. `labels` name the prompts in messages."""

    def __init__(
        self,
        pipe: Any,
        request: Request,
        options: CallOptions,
        labels: Sequence[str] | None = None,
        step_done: Callable[[], object] = lambda: None,
    ) -> None:
        self.pipe, self.request = pipe, request
        self.sampling, method = request.settings.sampling, request.settings.method
        self.references = [fit_reference(read_picture(each), self.sampling.size) for each in request.references]
        if method.quantise:
            check_float8(pipe._execution_device, pipe.experts[0].dtype)
        with taking_turns(pipe):
            self.denoiser = Denoiser(pipe, request, options, step_done)
            self.prompts, self.cut_short = pipe.encode_request(request, options)
        if method.binding:
            self.prompts[0] = self.prompts[0]._replace(binding=make_binding(method.binding))
        self.timed, self.count = self.prompts[0].events is not None, len(self.prompts[0].text)
        for number, (prompt, cut) in enumerate(zip(request.prompts, self.cut_short, strict=True), 1):
            remarks = timing_remarks(prompt, self.sampling, pipe.vae_scale_factor_temporal) if self.timed else []
            for remark in (*remarks, *cut):
                logger.warning("%s: %s", labels[number - 1] if labels else f"prompt {number}", remark)
        self.decoder = None if pipe.vae is None else choose_decoder(pipe.vae, method.vae_tiling, method.decoder)

    @property
    def method(self) -> dict[str, Any]:
        """How the videos were made. Ask once they have been read, since a decoder may have had to save memory."""
        method, window, model = self.request.settings.method, self.request.window, self.pipe.experts[0]
        attention = model.config.sparse_attention if method.self_attention != "dense" else None
        binding = "flat" if not self.timed else "adapter" if model.config.event_preset else "training-free"
        described = {"self_attention": "windowed" if window else attention or "dense", "window": window}
        described |= {"preset": method.preset, "binding": binding, "distilled_for": self.pipe.info.distilled_for}
        names = (None, method.binding) if method.binding else model.binding_names
        for key, name in zip(("event_preset", "text_binding"), names, strict=True):
            if self.timed and name not in (None, "default"):
                described[key] = name
        return described | ({"vae_tiling": self.decoder.tiled} if self.decoder else {})

    def latents(self) -> Tensor:
        """The first piece's latents, followed by each later piece's without its leading context."""
        if len(self.request.pieces) == 1 and not self.request.kept:
            return self._denoise(self.request.pieces[0], ())
        found: list[Tensor] = []
        deque(self._frames(found), 0)  # each piece goes on from decoded frames, so all are decoded
        return torch.cat(found, 2)

    def pixels(self) -> Tensor:
        """[B,3,T,H,W] in [−1, 1]. A video that is made in one piece is not rounded to bytes."""
        if len(self.request.pieces) == 1 and not self.request.kept:
            return torch.cat(list(self._decoded(self.latents())), 2)
        return to_pixels(np.stack([np.concatenate(list(video)) for video in self.each()]))

    def each(self) -> list[Iterator[np.ndarray]]:
        """Each video as uint8 [t,H,W,3] parts. A single one is made as it is read, in flat memory."""
        if self.count == 1:
            return [(parts[0] for parts in self._frames())]
        return [iter(video) for video in zip(*self._frames(), strict=True)]

    def _frames(self, latents_made: list[Tensor] | None = None) -> Iterator[Any]:
        """The videos from start to end, as the next few frames of each."""
        request, stride = self.request, self.pipe.vae_scale_factor_temporal
        recent: deque[Any] = deque(maxlen=max((piece.leading for piece in request.pieces), default=0))
        parts = {run.start: run for run in request.kept} | {piece.new.start: piece for piece in request.pieces}
        for _, part in sorted(parts.items()):
            if isinstance(part, Kept):
                start, stop, shift = part
                for frame in request.given.frames(range(start - shift, stop - shift), self.sampling):
                    recent.append([frame] * self.count)
                    yield [frame[None]] * self.count
                continue
            latents, position = self._denoise(part, list(recent)[len(recent) - part.leading :]), part.excerpt.start
            if latents_made is not None:
                latents_made.append(latents[:, :, math.ceil(part.leading / stride) if latents_made else 0 :])
            decoded: Iterator[np.ndarray] = map(to_frames, self._decoded(latents))
            for frames in one_ahead(decoded) if latents.is_cuda else decoded:
                new = frames[:, max(0, part.new.start - position) : max(0, part.new.stop - position)]
                recent.extend(new.swapaxes(0, 1))
                position += frames.shape[1]
                if new.size:
                    yield new

    def _denoise(self, piece: Piece, leading: Sequence[Any]) -> Tensor:
        """`leading` holds the frames before the new ones, each for every video."""
        with taking_turns(self.pipe):
            try:
                conditioning = conditioning_for(self.pipe, self._shown(piece, leading))
                held = conditioning.frames_held(len(piece.excerpt), self.pipe.vae_scale_factor_temporal)
                times = [(piece.excerpt.start + frames + 0.5) / self.sampling.fps for frames in held]
                prompt = self._during(self.prompts[0], [float(seconds.mean()) for seconds in times])
                return self.denoiser([prompt, *self.prompts[1:]], conditioning, times)
            finally:
                self.pipe.maybe_free_model_hooks()  # it also resets step caches

    def _shown(self, piece: Piece, leading: Sequence[Any]) -> Shown:
        """The frames and pictures that the piece must agree with."""
        request, first, frames = self.request, piece.excerpt.start, list(leading)
        for start, _, shift in request.kept:
            if start == piece.new.stop:
                # The VAE is causal, so the frames to lead into are encoded after the ones that they followed.
                wanted = range(piece.new.start - shift, piece.excerpt.stop - shift)
                found = list(request.given.frames(range(max(0, wanted.start), wanted.stop), self.sampling))
                found = found[:1] * max(0, -wanted.start) + found + found[-1:] * len(wanted)  # past either end, repeat
                frames += [[frame] * self.count for frame in found[: len(wanted)]]
        size = self.sampling.size
        pictures = {n - first: read_picture(picture, size) for n, picture in request.pictures.items() if n in piece.new}
        new = range(piece.leading, piece.new.stop - first)
        return Shown(len(piece.excerpt), new, np.stack(frames, 1) if frames else None, size, pictures, self.references)

    def _during(self, prompt: Prompt, seconds: list[float]) -> Prompt:
        """The prompt for frames at these times."""
        if prompt.events is None or not self.request.timelines:
            return prompt
        events, (start, end) = prompt.events, prompt.events.spans[..., :2].unbind(-1)
        if start.shape[1] > MANY_EVENTS and len(self.request.pieces) > 1:
            reach = (end - start).max()
            near = ((start - reach < np.nanmax(seconds)) & (np.nanmin(seconds) < end + reach)).any(0)
            near[0] = True  # a condition needs an event, even in a long gap
            events = EventCondition(*(part[:, near] for part in events))
        times = torch.tensor(seconds, dtype=torch.float32, device=prompt.text.device)
        return prompt._replace(events=events, frame_times=times.expand(self.count, -1))

    def _decoded(self, latents: Tensor) -> Iterator[Tensor]:
        """Other threads get their turn between the decoder's parts."""
        assert self.decoder is not None
        parts = self.decoder.pieces(latents)
        while True:
            with taking_turns(self.pipe):
                if (part := next(parts, None)) is None:
                    return self.pipe.maybe_free_model_hooks()  # an offloaded VAE leaves the card
            yield part


def one_ahead(items: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Make the next item in another thread, so that the GPU decodes while the reader encodes a file."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
