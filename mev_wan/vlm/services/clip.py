"""A question's stretch as an mp4 of its own, for a service that takes video."""

import io
from fractions import Fraction

import av

from mev_wan.data.decoding import open_video
from mev_wan.data.media import Media
from mev_wan.vlm.frames import Frames


def plain_mp4(media: Media, max_bytes: int) -> bytes | None:
    """The file itself if it is a small, silent H.264 mp4, as generated videos are. Those are judged untouched."""
    with open_video(media) as (container, stream):
        plain = "mp4" in container.format.name and len(container.streams) == 1 and stream.codec_context.name == "h264"
    with media.open() as file:
        return file.read(file.size) if plain and file.size <= max_bytes else None


def encode_clip(frames: Frames, max_side: int) -> bytes:
    """Just these frames, upright, with time 0 at the stretch's start. The sound and the file's tags stay behind."""
    rate = Fraction(frames.fps).limit_denominator(10_000)
    with av.open(encoded := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "16", "preset": "veryfast", "threads": "1"})
        stream.pix_fmt = "yuv420p"
        for index, picture in enumerate(frames.pictures(max_side)):
            if index == 0:
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = index, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return encoded.getvalue()
