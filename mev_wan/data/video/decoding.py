"""Decoding a video into frames with their times on screen, skipping unwanted frames and refusing damaged files."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import av
from av import Packet, VideoStream
from av.container import InputContainer

from mev_wan.data.video.media import Media
from mev_wan.errors import InputError

_WORTHWHILE = 1.0  # seconds; a jump empties the decoder, so a shorter one gains little
_REORDERING = 0.25  # seconds by which an index's decoding times may precede the times of display
_ROUNDING = 1e-4  # seconds
_LOOKAHEAD = 4  # packets


class Seeker:
    """`wanted()` is the next second that the reader needs, and `times` are all of them, if they are known."""

    def __init__(self, wanted: Callable[[], float], times: Sequence[float] | None) -> None:
        self._wanted, self._times = wanted, times
        self._origin: float | None = None
        self.target: float | None = None  # of the latest jump
        self.has_skipped = False

    def jump(self, container: InputContainer, stream: VideoStream, origin: float, now: float) -> bool:
        """Go to the last keyframe before the wanted second, if that lies ahead. `origin` is time 0's timestamp."""
        wanted, self._origin = self._wanted(), origin
        if wanted - now < _WORTHWHILE or wanted == self.target or not stream.time_base or not _is_trusted(container):
            return False
        stamp = int((origin + wanted - _REORDERING) / stream.time_base)
        # FFmpeg reads Matroska's index only at the first seek.
        if self.target is not None or "matroska" not in container.format.name:
            entry = stream.index_entries.search_timestamp(stamp)
            if entry < 0 or stream.index_entries[entry].timestamp * stream.time_base <= origin + now + _REORDERING:
                return False
        self.target, self.has_skipped = wanted, True
        container.seek(stamp, stream=stream)
        return True

    def thinned(self, container: InputContainer, stream: VideoStream, packets: Iterator[Packet]) -> Iterator[Packet]:
        """The same packets, with the decoder told before each whether it may drop a frame that no other builds on.

        H.264 alone: HEVC calls a frame "non-reference" even when a higher temporal layer needs it.
        """
        if self._times is None or stream.codec_context.name != "h264" or not _is_trusted(container):
            yield from packets
            return
        tick = float(stream.time_base or 0)
        coming: deque[Packet] = deque()
        stamps: deque[int] = deque(maxlen=4 * _LOOKAHEAD)
        while True:
            while len(coming) <= _LOOKAHEAD and (packet := next(packets, None)) is not None:
                coming.append(packet)
                if packet.pts is not None and not packet.is_discard:
                    stamps.append(packet.pts)
            if not coming:
                return
            packet, unwanted = coming.popleft(), False
            if (pts := packet.pts) is not None and self._origin is not None:
                # Any later frame bounds this one's time on screen, which a packet's own duration need not.
                later = min((stamp for stamp in stamps if stamp > pts), default=None)
                unwanted = later is not None and (
                    bisect_left(self._times, pts * tick - self._origin - _ROUNDING)
                    == bisect_left(self._times, later * tick - self._origin)
                )
            self.has_skipped |= unwanted
            stream.codec_context.skip_frame = "NONREF" if unwanted else "DEFAULT"
            yield packet


def _is_trusted(container: InputContainer) -> bool:
    return any(name in container.format.name for name in ("mp4", "matroska"))


_HEADER_SLACK = 0.1  # seconds, beyond one frame, by which an intact file may fall short of its header's length
_SOUND_LEAD = 0.03  # seconds by which an audio encoder's padding starts the sound early


@contextmanager
def open_video(media: Media) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with media.open() as file:
        try:
            # With no protocol allowed, a playlist cannot pull in other files or URLs.
            options = {"protocol_whitelist": "none"}
            with av.open(file.native(), "r", container_options=options, metadata_errors="replace") as container:
                streams = [
                    s for s in container.streams.video if av.stream.Disposition.attached_pic not in s.disposition
                ]
                if not streams:
                    raise InputError("has no video stream")
                stream = streams[0]
                if stream.codec_context is None:
                    raise InputError("its video codec is not supported")
                if stream.codec_context.name == "webp" and not stream.width:
                    raise InputError("animated WebP is not supported; save the video as MP4")
                if any(entry.pos + entry.size > file.size for entry in stream.index_entries):
                    raise InputError("truncated: its index lists frames past the end of the file")
                # Decoders paint over damage by default. H.264's marks such frames, and would explode at a clean cut.
                if stream.codec_context.name != "h264":
                    stream.codec_context.options = {"err_detect": "explode"}
                yield container, stream
        except av.FFmpegError as error:
            raise InputError(f"corrupt, truncated or not a video ({error.strerror})") from None


class Shown(NamedTuple):
    frame: av.VideoFrame
    until: float  # the second at which it leaves the screen, on a player's clock
    pixel_aspect: float
    delay: float  # of the video's first frame, which also stands for the time before it


def timed_frames(media: Media, seeker: Seeker | None) -> Iterator[Shown]:
    """The frames in order, always with those that `seeker` wants. The others may be left out or repeated."""
    try:
        yield from _timed_frames(media, seeker)
    except InputError:
        if seeker is None or not seeker.has_skipped:
            raise
        # An intact file may have a wrong index, or keyframes that lean on earlier frames.
        yield from _timed_frames(media, None)


def video_seconds(media: Media) -> float:
    """When the picture ends, from the packets: a header may be absent, or count the sound."""
    with open_video(media) as (container, stream):
        first, end = math.inf, 0.0
        for packet in _packets(container, stream):
            if packet.size and not packet.is_discard:
                start = _timestamp(container, stream, packet)
                start = end if start is None else start
                first, end = min(first, start), max(end, start + _duration(stream, packet))
        if first == math.inf:
            raise InputError("has no video frames")
        return end - _origin(container, first)


def _timed_frames(media: Media, seeker: Seeker | None) -> Iterator[Shown]:
    with open_video(media) as (container, stream):
        aspect = float(stream.sample_aspect_ratio or 1)
        frames = _frames(container, stream, seeker)
        shown, origin, delay, end, latest_start = None, None, 0.0, 0.0, math.inf
        while (frame := next(frames, None)) is not None:
            if (stamp := _timestamp(container, stream, frame)) is None:
                start = end
            else:
                if origin is None:
                    origin = _origin(container, stamp - end)
                    delay = stamp - end - origin
                start = stamp - origin
            if shown is not None:
                yield Shown(shown, start, aspect, delay)
            elif start > latest_start:
                raise InputError("a seek went too far")
            shown, end = frame, start + _duration(stream, frame)
            if seeker is not None and origin is not None and seeker.jump(container, stream, origin, start):
                frames, shown, latest_start = _frames(container, stream, seeker), None, seeker.target or 0.0
        if shown is None:
            raise InputError("has no video frames")
        yield Shown(shown, end, aspect, delay)


def _origin(container: InputContainer, first: float) -> float:
    """The timestamp of time 0, given the first frame's. Players and `ffmpeg -ss` count from the earliest stream."""
    if container.start_time is None or container.format.name == "avi":  # whose streams all start together
        return first
    start = container.start_time / av.time_base
    return first if abs(first - start) <= _SOUND_LEAD else start


def _timestamp(container: InputContainer, stream: av.VideoStream, item: av.VideoFrame | av.Packet) -> float | None:
    # AVI stores no presentation times, and FFmpeg's guesses ignore B-frames.
    stamp = item.dts if container.format.name == "avi" else item.pts
    return None if stamp is None else stamp * float(stream.time_base or 0)


def _duration(stream: av.VideoStream, item: av.VideoFrame | av.Packet) -> float:
    return (item.duration or 0) * float(stream.time_base or 0) or _period(stream)


def _period(stream: av.VideoStream) -> float:
    return 1 / float(stream.guessed_rate or 25)


def _frames(container: InputContainer, stream: av.VideoStream, seeker: Seeker | None) -> Iterator[av.VideoFrame]:
    packets = _packets(container, stream)
    keyed = False
    for packet in packets if seeker is None else seeker.thinned(container, stream, packets):
        keyed |= packet.is_keyframe
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if keyed:
                raise
            continue  # a recording may begin between two keyframes
        for frame in frames:
            if frame.is_corrupt:
                raise InputError(f"corrupt near {frame.time or 0:.2f} s")
            yield frame


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    reached = 0.0
    with suppress(IndexError):  # PyAV raises it after the last packet, if a stream first appeared in mid-file
        for packet in container.demux():  # every stream, since the header's length may be the sound's
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and (tick := packet.time_base):
                reached = max(reached, (stamp + (packet.duration or 0)) * float(tick))
            if packet.stream.index == stream.index:
                if packet.is_corrupt:
                    raise InputError(f"corrupt near {reached:.2f} s")
                yield packet
    declared = (stream.duration or 0) * float(stream.time_base or 0) or (container.duration or 0) / av.time_base
    # An mp4's index has been checked already, and its edit lists make its header a poor guide.
    if "mp4" not in container.format.name and reached < declared - _period(stream) - _HEADER_SLACK:
        raise InputError(f"truncated: it stops at {reached:.2f} s of {declared:.2f} s")
