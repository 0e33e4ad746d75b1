"""Writing frames as an mp4 that browsers play."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import ArrayLike, NDArray

from mev_wan.data.video.decoding import Shown
from mev_wan.data.video.picture import BT709_MATRIX, SCALER, Picture, decoded_from
from mev_wan.data.video.sound import SoundSpan, add_sound, audible_spans
from mev_wan.errors import InputError, located
from mev_wan.files.atomic import atomic_path
from mev_wan.timeline import Event
from mev_wan.timeline.subtitles import timed_text

Frames = ArrayLike | Iterable[ArrayLike]

# x264's result follows its number of threads, so that never depends on the machine. Without cpu-independent it also
# varies from run to run on narrow frames.
_MAX_THREADS, _ROWS_A_THREAD = 12, 32
# A quick search, which matches the default preset's picture at a lower CRF. Trellis and a fixed pattern of frame types
# save 3 to 4 dB on frames that are encoded ten times.
_SEARCH = "cpu-independent=1:me=dia:partitions=i8x8,i4x4:trellis=1:b-adapt=0:scenecut=0:chroma-qp-offset=-2"
_CRF_OFFSET = 2
_TO_YUV = SCALER | Interpolation.FULL_CHR_H_INP  # the same picture, by a faster path
# swscale puts chroma between the pixels, and untagged H.264 has it on the left one. Tagging it is right in more places
# than moving it: readers that ignore the tag, such as OpenCV and FFmpeg before 7.1, take it to be centred.
_CENTRED = {"chroma_sample_location": "center"}
_MILLISECOND = Fraction(1, 1000)


def write_video(
    path: str | Path, frames_uint8: Frames, fps: float, crf: int = 18, subtitles: Sequence[Event] = ()
) -> None:
    """Write RGB frames as H.264 in yuv420p, tagged BT.709. A failure leaves `path` as it was.

    The frames are one array [T,H,W,3], or an iterable of pieces [t,H,W,3] or of frames, which is read as it is written.
    """
    with located(path):
        try:
            with atomic_path(Path(path)) as draft:
                encode_video(draft, frames_uint8, fps, crf, subtitles)
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}") from None


def encode_video(
    path: Path,
    frames_uint8: Frames,
    fps: float,
    crf: int = 18,
    subtitles: Sequence[Event] = (),
    sound: Sequence[SoundSpan] = (),
) -> None:
    """`write_video` in place, so do it under `atomic_path`. If any of the spans has sound, the rest is silence."""
    if not 0.01 <= fps <= 1000:
        raise InputError(f"fps must be between 0.01 and 1000, not {fps}")
    if not 1 <= crf <= 51:  # 0 switches x264 to a lossless profile that browsers refuse
        raise InputError(f"crf must be between 1 and 51, not {crf}")
    rate, spans = Fraction(float(fps)).limit_denominator(1001), audible_spans(sound)
    try:
        count = _encode(path.absolute(), _each_frame(frames_uint8), rate, crf, subtitles)
        if spans:  # in a second pass, since only now is the length known
            with atomic_path(path) as draft, _open_mp4(draft.absolute()) as output:
                add_sound(path.absolute(), output, spans, float(count / rate))
    except av.FFmpegError as error:
        raise InputError(f"cannot be written: {error.strerror}") from None


def _each_frame(frames: Any) -> Iterator[NDArray[np.uint8]]:
    whole, size = hasattr(frames, "__array__") or not isinstance(frames, Iterable), None
    for piece in map(np.asarray, [frames] if whole else frames):
        piece = piece[None] if piece.ndim == 3 and not whole else piece
        if piece.dtype != np.uint8 or piece.ndim != 4 or piece.shape[3] != 3 or 0 in piece.shape[1:]:
            raise InputError(f"frames must be uint8 [T,H,W,3], not {piece.dtype} {list(piece.shape)}")
        height, width = piece.shape[1:3]
        if height % 2 or width % 2:
            raise InputError(f"yuv420p needs an even height and width, not {height}×{width}")
        if (size := size or (height, width)) != (height, width):
            raise InputError(f"the frames change size, from {size[0]}×{size[1]} to {height}×{width}")
        yield from piece


def _encode(
    path: Path, frames: Iterator[NDArray[np.uint8]], rate: Fraction, crf: int, subtitles: Sequence[Event]
) -> int:
    """Returns the number of frames."""
    if (first := next(frames, None)) is None:
        raise InputError("frames must be uint8 [T,H,W,3], with at least one frame")
    with _open_mp4(path) as container:
        options = {"preset": "veryfast", "x264-params": _SEARCH, "crf": str(max(1, crf - _CRF_OFFSET))}
        stream = container.add_stream("libx264", rate, options=options | _CENTRED)
        codec = stream.codec_context
        codec.thread_type = "FRAME"  # these work on while the caller makes the next piece; slice threads would not
        codec.thread_count = min(_MAX_THREADS, math.ceil(len(first) / _ROWS_A_THREAD))
        codec.height, codec.width = first.shape[:2]
        codec.pix_fmt = "yuv420p"
        codec.colorspace, codec.color_range = BT709_MATRIX, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        if subtitles:
            _add_text_track(container, subtitles)
        reformatter, picture = VideoReformatter(), Picture(None)
        for index, pixels in enumerate(chain([first], frames)):
            frame = _original_planes(pixels, picture) or reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_TO_YUV,
                threads=1,
            )
            frame.pts, frame.time_base = index, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return index + 1


def _open_mp4(path: Path) -> OutputContainer:
    return av.open(path, "w", format="mp4", container_options={"movflags": "+faststart"})


def _original_planes(pixels: NDArray[np.uint8], picture: Picture) -> av.VideoFrame | None:
    """The YUV that these pixels were read from, if it shows exactly them under our tags.

    A trip through RGB blurs and clips colour, so the frames that a retake keeps would decay with each one.
    """
    if (source := decoded_from(pixels)) is None or (source.height, source.width) != pixels.shape[:2]:
        return None
    frame = av.VideoFrame.from_ndarray(source.to_ndarray(), "yuv420p")  # without its frame type, times and tags
    frame.colorspace, frame.color_range = BT709_MATRIX, ColorRange.MPEG
    return frame if np.array_equal(picture(Shown(frame, 0, 1, 0)), pixels) else None


def _add_text_track(container: OutputContainer, events: Sequence[Event]) -> None:
    track: Any = container.add_stream("mov_text")
    track.codec_context.subtitle_header = b"[Script Info]\n"  # with no styles, FFmpeg describes its default one
    track.time_base = _MILLISECOND
    for start, end, sample in timed_text(events):
        packet = av.Packet(sample)
        packet.stream, packet.time_base = track, _MILLISECOND
        packet.pts, packet.dts, packet.duration = start, start, end - start
        container.mux(packet)
