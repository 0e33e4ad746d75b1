"""A decoded frame as a player shows it: RGB, upright, with square pixels."""

import threading
from typing import Any, cast

import numpy as np
from av import FFmpegError, VideoFrame
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from mev_wan.data.video.decoding import Shown, timed_frames
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError

# swscale widens the bicubic filter when it shrinks, which antialiases. Its default rounding darkens by a level or two.
SCALER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
PLANAR_RGB = "gbrp"  # the same pixels as rgb24 in half the time, as planes of green, blue and red

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
_TO_SDR: dict[str, Any] = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
_MATRIX_FILTERS = {8: "colorspace=iall=bt709:ispace=ycgco:all=bt709", 10: "setparams=colorspace=bt2020nc"}
_per_thread = threading.local()


class Picture:
    """Converts one stream's frames to `size` (height, width), scaled to cover it and centre-cropped.

    Without `size`, every frame takes the first one's displayed size.
    """

    def __init__(self, size: tuple[int, int] | None) -> None:
        self._size = size
        self._reformatter = VideoReformatter()

    def __call__(self, shown: Shown) -> NDArray[np.uint8]:
        frame = shown.frame
        transposed, row_step, column_step = _orientation(frame)
        stored = frame.height, max(1, round(frame.width * shown.pixel_aspect))
        upright = stored[::-1] if transposed else stored
        height, width = self._size = self._size or upright
        scale = max(height / upright[0], width / upright[1])
        rgb = self._to_rgb(frame, round(stored[1] * scale), round(stored[0] * scale))
        pixels = np.empty((height, width, 3), np.uint8)  # not a view, which would keep what is cropped in memory
        for channel, plane in zip((1, 2, 0), rgb.planes, strict=True):
            flat = np.frombuffer(plane, np.uint8)  # type: ignore[call-overload]
            values = flat.reshape(plane.height, plane.line_size)[:, : plane.width]
            values = (values.T if transposed else values)[::row_step, ::column_step]
            top, left = (values.shape[0] - height) // 2, (values.shape[1] - width) // 2
            pixels[..., channel] = values[top : top + height, left : left + width]
        return pixels

    def _to_rgb(self, frame: VideoFrame, width: int, height: int) -> VideoFrame:
        """By the matrix, range and transfer in the frame's tags."""
        reformatter, options = self._reformatter, {}
        if frame.color_trc in _HDR:  # its colour table takes seconds to build, so later files reuse it
            reformatter, options = vars(_per_thread).setdefault("reformatter", reformatter), _TO_SDR
        try:
            frame = _filtered(frame)
            return reformatter.reformat(frame, width, height, PLANAR_RGB, interpolation=SCALER, threads=1, **options)
        except (OSError, FFmpegError):
            tags = f"{frame.format.name}, colour matrix {frame.colorspace}"
            raise InputError(f"its colours ({tags}) cannot be converted to RGB; encode it as BT.709") from None


def corrections(media: Media) -> list[str]:
    """The steps that reading this video adds to a plain decode, such as deinterlacing. Empty for most videos."""
    first = next(timed_frames(media))
    steps = _filters(first.frame)
    if first.frame.color_trc in _HDR:
        steps.append("HDR")
    if first.delay:
        steps.append(f"delay={first.delay:.3f}")
    return steps


def content_key(media: Media) -> str:
    """Changes whenever the frames that are read do: the file's SHA-256, followed by any `corrections`."""
    digest = media.sha256()
    try:
        return " ".join([digest, *corrections(media)])
    except InputError:  # whoever reads its frames reports the damage
        return digest


def _filters(frame: VideoFrame) -> list[str]:
    """For the matrices that swscale lacks, and to keep one field, since an interlaced frame shows two moments."""
    return list(filter(None, (_MATRIX_FILTERS.get(frame.colorspace), "field" if frame.interlaced_frame else None)))


def _filtered(frame: VideoFrame) -> VideoFrame:
    if not (filters := _filters(frame)):
        return frame
    graph = Graph()
    source = f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    chain = [f"{source}:colorspace={frame.colorspace}:range={frame.color_range}", *filters, "buffersink"]
    graph.link_nodes(*(graph.add(*step.split("=", 1)) for step in chain)).configure()
    graph.push(frame)
    return cast(VideoFrame, graph.pull())


def _orientation(frame: VideoFrame) -> tuple[bool, int, int]:
    """Whether to transpose, then the step along rows and columns. `frame.rotation` alone would miss reflections."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) shows at (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
