"""A decoded frame as a player shows it: sRGB, upright, with square pixels."""

from typing import cast

import numpy as np
from av import FFmpegError, VideoFrame
from av.filter import Graph
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mev_wan.data.video.colour import apply_profile, conversion, to_srgb
from mev_wan.data.video.decoding import Shown, timed_frames
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError

# swscale widens the bicubic filter when it shrinks, which antialiases. Its default rounding darkens by a level or two.
SCALER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
PLANAR_RGB = "gbrp"  # the same pixels as rgb24 in half the time, as planes of green, blue and red
BT709_MATRIX = 1  # FFmpeg's AVCOL_SPC_BT709, for which PyAV has no name

_MATRIX_FILTERS = {8: "colorspace=iall=bt709:ispace=ycgco:all=bt709", 10: "setparams=colorspace=bt2020nc"}


class _Decoded(np.ndarray):
    """Owns RGB pixels, and keeps the frame that they came from for as long as any view of them lives."""

    frame: VideoFrame


def decoded_from(pixels: np.ndarray) -> VideoFrame | None:
    """The BT.709 yuv420p frame of the same size that `Picture` made these pixels from. They may have been edited."""
    while isinstance(pixels.base, np.ndarray):
        pixels = pixels.base
    return pixels.frame if isinstance(pixels, _Decoded) else None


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
        deep = conversion(frame.color_primaries, frame.color_trc) is not None
        rgb = self._to_rgb(frame, round(stored[1] * scale), round(stored[0] * scale), deep)
        pixels = np.empty((height, width, 3), "<u2" if deep else np.uint8)  # a view would keep what is cropped
        if (frame.height, frame.width, frame.format.name, frame.colorspace) == (height, width, "yuv420p", BT709_MATRIX):
            owner = _Decoded(pixels.shape, pixels.dtype)
            pixels, owner.frame = np.asarray(owner), frame
        for channel, plane in zip((1, 2, 0), rgb.planes, strict=True):
            flat = np.frombuffer(plane, pixels.dtype)  # type: ignore[call-overload]
            values = flat.reshape(plane.height, -1)[:, : plane.width]
            values = (values.T if transposed else values)[::row_step, ::column_step]
            top, left = (values.shape[0] - height) // 2, (values.shape[1] - width) // 2
            pixels[..., channel] = values[top : top + height, left : left + width]
        if deep:
            return to_srgb(pixels, frame.color_primaries, frame.color_trc)
        if profile := frame.side_data.get("ICC_PROFILE"):
            return np.array(apply_profile(Image.fromarray(pixels), bytes(profile)))
        return pixels

    def _to_rgb(self, frame: VideoFrame, width: int, height: int, deep: bool) -> VideoFrame:
        """By the matrix, range and chroma siting in the frame's tags."""
        layout = f"{PLANAR_RGB}16le" if deep else PLANAR_RGB
        try:
            return self._reformatter.reformat(_filtered(frame), width, height, layout, interpolation=SCALER, threads=1)
        except (OSError, FFmpegError):
            tags = f"{frame.format.name}, colour matrix {frame.colorspace}"
            raise InputError(f"its colours ({tags}) cannot be converted to RGB; encode it as BT.709") from None


def corrections(media: Media) -> list[str]:
    """The steps that reading this video adds to a plain decode, such as deinterlacing. Empty for most videos."""
    first = next(timed_frames(media))
    frame = first.frame
    colour = conversion(frame.color_primaries, frame.color_trc) or (frame.side_data.get("ICC_PROFILE") and "ICC")
    steps = _filters(frame) + ([colour] if colour else [])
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
