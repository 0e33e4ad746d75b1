"""The path of one call's videos: encode the text, and then for each piece, denoise it and decode it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mev_wan.data.video.stills import read_picture
from mev_wan.models.pieces import Piece
from mev_wan.models.request import Request
from mev_wan.models.sampling import timing_remarks
from mev_wan.models.sharing import taking_turns
from mev_wan.models.vae import choose_decoder, to_frames, to_pixels
from mev_wan.models.wan.conditioning import FrameConditioning, Shown
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.denoising import LoopOptions, Passes, denoise
from mev_wan.models.wan.event_loras import EventLoras
from mev_wan.models.wan.float8 import check_float8
from mev_wan.models.wan.self_attention import choose_self_attention
from mev_wan.models.wan.text import TextOptions
from mev_wan.nn import EventCondition
from mev_wan.nn.bindings import make_binding

MANY_EVENTS = 32  # past this, a piece gets only the events that can reach it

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
        self.sampling, method = request.settings.sampling, request.settings.method
        if method.quantise:
            check_float8(pipe._execution_device, pipe.experts[0].dtype)
        scaled = [timeline.scaled_to(self.sampling.num_frames / self.sampling.fps) for timeline in request.timelines]
        with taking_turns(pipe):
            self.loras = EventLoras(
                pipe.experts[0], request.loras, [t for t in scaled for _ in range(text.num_videos_per_prompt)]
            )
            self.prompts, self.cut_short = pipe.encode_request(request, text)
        if method.binding:
            self.prompts[0] = self.prompts[0]._replace(binding=make_binding(method.binding))
        timed, self.count = self.prompts[0].events is not None, len(self.prompts[0].text)
        for number, (prompt, cut) in enumerate(zip(request.prompts, self.cut_short, strict=True), 1):
            for remark in (
                *(timing_remarks(prompt, self.sampling, pipe.vae_scale_factor_temporal) if timed else ()),
                *cut,
            ):
                logger.warning("%s: %s", labels[number - 1] if labels else f"prompt {number}", remark)
        self.decoder = None if pipe.vae is None else choose_decoder(pipe.vae, method.vae_tiling, method.decoder)
        binding = "flat" if not timed else "adapter" if pipe.experts[0].config.event_preset else "training-free"
        attention = pipe.info.sparse_attention or "dense"
        self._method = {"self_attention": attention, "window": None, "preset": method.preset, "binding": binding}
        branch, in_text = (None, method.binding) if method.binding else pipe.experts[0].binding_names
        named = {"event_preset": branch, "text_binding": in_text}
        self._method |= {key: name for key, name in named.items() if timed and name not in (None, "default")}

    @property
    def method(self) -> dict[str, Any]:
        """How the videos were made. Ask once they have been read, since a decoder may have had to save memory."""
        return self._method | (self.decoder.describe() if self.decoder else {})

    def latents(self) -> Tensor:
        """The first piece's, and after them the new ones of each later piece."""
        if len(self.request.pieces) == 1 and not self.request.kept:
            return self._denoise(self.request.pieces[0], ())
        found: list[Tensor] = []
        deque(self._frames(found), 0)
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
        request, position = self.request, 0
        recent: deque[Any] = deque(maxlen=max((piece.leading for piece in request.pieces), default=0))
        for piece in (*request.pieces, None):
            for start, stop, shift in request.kept:
                if position <= start and (piece is None or stop <= piece.new.start):
                    for frame in request.given.frames(range(start - shift, stop - shift), self.sampling):
                        recent.append([frame] * self.count)
                        yield [frame[None]] * self.count
            if piece is None:
                return
            latents, position = self._denoise(piece, list(recent)[len(recent) - piece.leading :]), piece.excerpt.start
            if latents_made is not None:
                latents_made.append(
                    latents[:, :, -(-piece.leading // self.pipe.vae_scale_factor_temporal) * bool(latents_made) :]
                )
            decoded: Iterator[np.ndarray] = map(to_frames, self._decoded(latents))
            for frames in one_ahead(decoded) if latents.is_cuda else decoded:
                new = frames[:, max(0, piece.new.start - position) : max(0, piece.new.stop - position)]
                recent.extend(new.swapaxes(0, 1))
                position += frames.shape[1]
                if new.size:
                    yield new
            position = piece.new.stop

    def _denoise(self, piece: Piece, leading: Sequence[Any]) -> Tensor:
        """`leading` holds the frames before the new ones, each for every video."""
        pipe, settings, first = self.pipe, self.request.settings, piece.excerpt.start
        sampling, stride = self.sampling.replace(num_frames=len(piece.excerpt)), pipe.vae_scale_factor_temporal
        with taking_turns(pipe):
            try:
                conditioning = FrameConditioning.of(pipe, self._shown(piece, leading))
                held = np.split(np.arange(len(piece.excerpt)), range(1, len(piece.excerpt), stride))
                timeless = np.full((conditioning.references, 1), np.nan)  # a reference sees no events
                times = [
                    (first + frames + 0.5) / sampling.fps
                    for frames in (*timeless, *held, *np.array(conditioning.keyframe_frames)[:, None])
                ]
                prompt = self._during(self.prompts[0], [float(seconds.mean()) for seconds in times])
                own_times = None if prompt.frame_times is None else prompt.frame_times[:, : len(held)]
                attention, described = choose_self_attention(settings, len(held), prompt.events, own_times)
                self._method |= described
                restyle = partial(self.loras.add, times=times) if self.request.loras else None
                passes = Passes([prompt, *self.prompts[1:]], conditioning, attention, restyle)
                return denoise(pipe, passes, sampling, settings.method, self.loop, self.step_done)
            finally:
                pipe.maybe_free_model_hooks()  # it also resets step caches

    def _shown(self, piece: Piece, leading: Sequence[Any]) -> Shown:
        request, first, frames = self.request, piece.excerpt.start, list(leading)
        for start, _, shift in request.kept:
            if start == piece.new.stop:
                # The VAE is causal, so the frames to lead into are encoded after the ones that they followed.
                wanted = range(piece.new.start - shift, piece.excerpt.stop - shift)
                found = list(request.given.frames(range(max(0, wanted.start), wanted.stop), self.sampling))
                found = found[:1] * max(0, -wanted.start) + found + found[-1:] * len(wanted)
                frames += [[frame] * self.count for frame in found[: len(wanted)]]
        pictures = {
            n - first: read_picture(p, self.sampling.size) for n, p in request.pictures.items() if n in piece.new
        }
        new = range(piece.leading, piece.new.stop - first)
        known, references = np.stack(frames, 1) if frames else None, list(map(read_picture, request.references))
        return Shown(len(piece.excerpt), new, known, self.sampling.size, pictures, references)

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


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item in another thread, so that the GPU decodes while the reader encodes a file."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
