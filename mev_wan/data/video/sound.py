"""Carrying the sound of source videos into a new one, so that it moves with their frames."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from heapq import merge
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition

from mev_wan.data.video.decoding import has_index, open_video, timed_frames
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError

RATE = 48_000
_FADE = 240  # samples, on each side of a cut
# Samples by which a timestamp may stray before it counts as a gap. Phones often step theirs after the first packet.
_JITTER, _JITTER_AT_FIRST = 960, 144
_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # any other becomes stereo


class SoundSpan(NamedTuple):
    """Seconds `start` to `end` of `source`, on the clock of `frames_at`, play from second `at` of the new video."""

    source: Media
    start: float
    end: float
    at: float


def audible_spans(spans: Sequence[SoundSpan]) -> list[SoundSpan]:
    """Those whose source has sound, in order. Spans that continue each other are joined, as no cut lies between."""
    joined: list[SoundSpan] = []
    for span in sorted(spans, key=lambda span: span.at):
        last = joined[-1] if joined else None
        gap = span.at - (last.at + last.end - last.start if last else 0)
        if not (0 <= span.start <= span.end < math.inf and -1e-3 < gap < math.inf):
            raise InputError(f"`sound`: the span at {span.at:g} s is reversed, negative or overlaps the one before")
        if last and last.source == span.source and max(gap, abs(span.start - last.end)) < 1e-3:
            span = joined.pop()._replace(end=span.end)
        joined.append(span)
    channels = cache(_channels)
    return [span for span in joined if channels(span.source)]


def add_sound(silent: Path, output: OutputContainer, spans: Sequence[SoundSpan], seconds: float) -> None:
    """Copy the video `silent`, which lasts `seconds`, to `output`, with an AAC track made of `audible_spans`."""
    first = spans[0]
    with av.open(silent) as video:
        copies = [output.add_stream_from_template(stream) for stream in video.streams]
        unmoved = len(spans) == 1 and first.start == first.at and first.end - first.start > seconds - 1e-3
        if unmoved and (track := _copy_of_track(first.source, output, seconds)):
            sounds: Iterator[Any] = _copied(first.source)
        else:
            layout = _LAYOUTS.get(max(map(_channels, {span.source for span in spans})), "stereo")
            track = output.add_stream("aac", RATE, layout=layout)
            sounds = _encoded(track, _samples(spans, round(seconds * RATE), layout))
        pictures: Iterator[Any] = ((packet, copies[packet.stream_index]) for packet in video.demux() if packet.size)
        for packet, stream in merge(pictures, zip(sounds, repeat(track)), key=lambda p: p[0].dts * p[0].time_base):
            packet.stream = stream
            output.mux(packet)


@contextmanager
def _open_sound(media: Media) -> Iterator[tuple[Any, Any, float]]:
    """The container, its track, and the timestamp of the picture's time 0."""
    origin = next(timed_frames(media)).origin
    with open_video(media) as (container, _):
        yield container, _sound_stream(container), origin


def _sound_stream(container: InputContainer) -> av.AudioStream | None:
    """The track that a player would choose, of those that can be decoded."""
    tracks = [stream for stream in container.streams.audio if stream.codec_context and stream.codec_context.channels]
    return max(tracks, key=lambda stream: Disposition.default in stream.disposition, default=None)


def _channels(media: Media) -> int:
    with open_video(media) as (container, _):
        return stream.codec_context.channels if (stream := _sound_stream(container)) else 0


def _copy_of_track(media: Media, output: OutputContainer, seconds: float) -> av.AudioStream | None:
    """A new stream for the source's own packets, if they are AAC that fills `seconds` from time 0 with no edits."""
    with _open_sound(media) as (_, stream, origin):
        codec, tick = stream.codec_context, float(stream.time_base)
        strays = (stream.start_time or 0) * tick - origin, (stream.duration or 0) * tick - seconds
        padding = stream.frames * codec.frame_size / codec.sample_rate - seconds
        fits = codec.name == "aac" and max(map(abs, strays)) < 0.04 and 0 <= padding < 0.1
        return output.add_stream_from_template(stream) if fits else None


def _copied(media: Media) -> Iterator[av.Packet]:
    with _open_sound(media) as (container, stream, origin):
        for packet in container.demux(stream):
            if packet.size:
                packet.pts = packet.dts = packet.pts - round(origin / packet.time_base)
                yield packet


def _encoded(track: av.AudioStream, blocks: Iterator[np.ndarray]) -> Iterator[av.Packet]:
    codec, position = track.codec_context, 0
    codec.bit_rate = 128_000 * codec.channels
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block, np.float32), "fltp", codec.layout.name)
        frame.sample_rate, frame.pts, position = RATE, position, position + frame.samples
        yield from track.encode(frame)
    yield from track.encode(None)


def _samples(spans: Sequence[SoundSpan], total: int, layout: str) -> Iterator[np.ndarray]:
    """`total` samples in all, as blocks [channels,n]."""
    done, channels = 0, av.AudioLayout(layout).nb_channels

    def silence(until: int) -> Iterator[np.ndarray]:
        return (np.zeros((channels, min(RATE, until - start))) for start in range(done, until, RATE))

    for span in spans:
        first, stop = round(span.at * RATE), min(total, round((span.at + span.end - span.start) * RATE))
        for time, block in _decoded(span.source, span.start, layout):
            position = first + round((time - span.start) * RATE)
            if done > first and abs(position - done) < (_JITTER if done > first + 4 * _JITTER else _JITTER_AT_FIRST):
                position = done
            if position >= stop:
                break
            if len(kept := np.arange(max(done, first, position), min(stop, position + block.shape[1]))):
                yield from silence(kept[0])
                yield block[:, kept - position] * (np.minimum(kept - first, stop - 1 - kept) / _FADE).clip(max=1)
                done = int(kept[-1]) + 1
    yield from silence(total)


def _decoded(media: Media, start: float, layout: str) -> Iterator[tuple[float, np.ndarray]]:
    """Blocks [channels,n] with their times on the picture's clock, from before `start`."""
    # A broadcast may change its format midway. With integer samples, FFmpeg scales a downmix so that it cannot clip.
    resampler = cache(lambda *_: av.AudioResampler("s32p", layout, RATE))
    with _open_sound(media) as (container, stream, origin), suppress(IndexError):  # see `decoding._packets`
        if start > 2 and has_index(container):
            container.seek(round((origin + start - 1) * av.time_base))  # a decoder needs the packets before
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:  # as in a player, a broken packet is silent; a recording may begin with one
                continue
            for frame in frames:
                for block in resampler(frame.format.name, frame.layout.name, frame.sample_rate).resample(frame):
                    yield (block.time or 0) - origin, block.to_ndarray() / 2**31
