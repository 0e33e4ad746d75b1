from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def encode():
    """Write a clip with PyAV alone. A frame is an RGB array, a grey level, or a VideoFrame."""

    def write(path, frames, fps=10, milliseconds=None, codec="libx264", setup=None, options=None):
        frames = [np.full((32, 48, 3), f, np.uint8) if isinstance(f, int) else f for f in frames]
        frames = [av.VideoFrame.from_ndarray(f, "rgb24") if isinstance(f, np.ndarray) else f for f in frames]
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w", container_options=options) as container:
            stream = container.add_stream(codec, fps, options={"qp": "4"} if codec == "libx264" else {})
            stream.codec_context.width, stream.codec_context.height = frames[0].width, frames[0].height
            stream.codec_context.time_base = tick = Fraction(1, 1000 if milliseconds else fps)
            if setup:
                setup(stream)
            for index, frame in enumerate(frames):
                frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, tick
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return path

    return write


@pytest.fixture
def greys():
    """Each frame's grey level, to the nearest ten."""
    return lambda frames: [round(frame.mean() / 10) * 10 for frame in frames]


@pytest.fixture
def noise():
    return np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), dtype=np.uint8)
