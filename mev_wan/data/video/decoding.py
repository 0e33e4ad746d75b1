"""Decoding a video into frames with their times on screen, seeking over long gaps and refusing damaged files."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import av
from av import VideoStream
from av.container import InputContainer
from av.stream import Disposition

from mev_wan.data.video.media import Media
from mev_wan.errors import InputError

_SHORTEST_JUMP = 1.0  # seconds; a jump empties the decoder, so a shorter one gains little
_REORDERING = 0.25  # seconds by which an index's decoding times may precede the times of display
_HEADER_SLACK = 0.1  # seconds, beyond one frame, by which an intact file may fall short of its header's length
_SOUND_LEAD = 0.03  # seconds by which an audio encoder's padding starts the sound early
_BLOCK_HEADER, _CLUSTER_HEADER = 32, 256  # bytes that Matroska may put around a packet, and between two
_PYAV_18 = av.__version__.startswith("18.")
# By default PyAV 18 refuses tags that are not UTF-8. Later releases accept them, and no longer take this keyword.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_18 else {}


class Seeker:
    """Jumps over frames that nobody needs. `wanted()` is the next second that the reader does need."""

    def __init__(self, wanted: Callable[[], float]) -> None:
        self._wanted = wanted
        self.target: float | None = None  # of the latest jump

    def jump(self, container: InputContainer, stream: VideoStream, origin: float, now: float) -> bool:
        """Go to the last keyframe before the wanted second, if that lies ahead. `origin` is time 0's timestamp."""
        wanted = self._wanted()
        if wanted - now < _SHORTEST_JUMP or wanted == self.target or not stream.time_base or not has_index(container):
            return False
        stamp = int((origin + wanted - _REORDERING) / stream.time_base)
        # FFmpeg reads Matroska's index only at the first seek.
        if self.target is not None or "matroska" not in container.format.name:
            entry = stream.index_entries.search_timestamp(stamp)
            if entry < 0 or stream.index_entries[entry].timestamp * stream.time_base <= origin + now + _REORDERING:
                return False
        self.target = wanted
        container.seek(stamp, stream=stream)
        return True


def has_index(container: InputContainer) -> bool:
    return any(name in container.format.name for name in ("mp4", "matroska"))


@contextmanager
def open_video(media: Media) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with media.open() as file:
        try:
            # With no protocol allowed, a playlist cannot pull in other files or URLs.
            options, size = {"protocol_whitelist": "none"}, media.byte_count()
            with av.open(file, "r", container_options=options, **_ANY_TAGS) as container:
                streams = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
                if not streams:
                    raise InputError("has no video stream")
                stream = min(streams, key=lambda s: s.frames == 1)  # an animated AVIF starts with a still
                if stream.frames == 1 and any(Disposition.dependent in s.disposition for s in streams):
                    raise InputError("it is a picture stored in tiles, not a video; save it as PNG or JPEG")
                if stream.codec_context is None:
                    raise InputError("its video codec is not supported")
                if stream.codec_context.name == "webp" and not stream.codec_context.width:
                    raise InputError("animated WebP is not supported; save the video as MP4")
                if any(entry.pos + entry.size > size for entry in stream.index_entries):
                    raise InputError("truncated: its index lists frames past the end of the file")
                # Decoders hide damage by default. H.264's marks it, and this option would reject a clean cut.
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
    origin: float = 0.0  # the timestamp of time 0, in seconds


def timed_frames(media: Media, seeker: Seeker | None = None) -> Iterator[Shown]:
    """The frames in order, always with those that `seeker` wants. The others may be left out or repeated."""
    try:
        yield from _timed_frames(media, seeker)
    except InputError:
        if seeker is None or seeker.target is None:
            raise
        # An intact file may have a wrong index, or keyframes that depend on earlier frames.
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
        frames = _frames(container, stream)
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
                yield Shown(shown, start, aspect, delay, origin or 0.0)
            elif start > latest_start:
                raise InputError("a seek went too far")
            shown, end = frame, start + _duration(stream, frame)
            if seeker is not None and origin is not None and seeker.jump(container, stream, origin, start):
                frames, shown, latest_start = _frames(container, stream), None, seeker.target or 0.0
        if shown is None:
            raise InputError("has no video frames")
        yield Shown(shown, end, aspect, delay, origin or 0.0)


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


def _frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    keyed, codec = False, stream.codec_context
    for packet in _packets(container, stream):
        keyed |= packet.is_keyframe
        if _PYAV_18 and "png" in codec.name and b"iCCP" in (codec.extradata or b"") + bytes(packet).split(b"IDAT")[0]:
            raise InputError("reading a PNG with a colour profile as a video needs PyAV 19")  # 18 frees it twice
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


def _gapless(packets: Iterator[av.Packet], stream: av.VideoStream) -> Iterator[av.Packet]:
    """FFmpeg silently skips from damage in Matroska to the next cluster, which looks like a variable frame rate.

    Only damage leaves both unread bytes and a gap in time between two frames.
    """
    position = time = -math.inf  # how far the packets so far reach, in bytes and seconds
    for packet in packets:
        if packet.size and packet.stream is stream and packet.pts is not None and packet.pos is not None:
            start = packet.pts * float(stream.time_base or 0)
            if packet.pos > position + _CLUSTER_HEADER and start > time + _period(stream) / 2 > 0:
                raise InputError(f"corrupt: the frames from {time:.2f} to {start:.2f} s are missing")
            position, time = packet.pos, max(time, start + _duration(stream, packet))
        position += _BLOCK_HEADER + packet.size + sum(data.data_size for data in packet.iter_sidedata())
        yield packet


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    reached, packets = 0.0, container.demux()  # every stream, since the header's length may be the sound's
    with suppress(IndexError):  # PyAV raises it after the last packet, if a stream first appeared in mid-file
        for packet in _gapless(packets, stream) if "matroska" in container.format.name else packets:
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and (tick := packet.time_base):
                reached = max(reached, (stamp + (packet.duration or 0)) * float(tick))
            if packet.stream is stream:
                if packet.is_corrupt:
                    raise InputError(f"corrupt near {reached:.2f} s")
                yield packet
    declared = (stream.duration or 0) * float(stream.time_base or 0) or (container.duration or 0) / av.time_base
    # An mp4's index has been checked already, and its edit lists make its header a poor guide.
    if "mp4" not in container.format.name and reached < declared - _period(stream) - _HEADER_SLACK:
        raise InputError(f"truncated: it stops at {reached:.2f} s of {declared:.2f} s")
