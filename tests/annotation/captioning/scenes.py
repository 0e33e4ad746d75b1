"""A camera that moves over a picture, by PIL's transform alone."""

import math

import numpy as np
from PIL import Image


def texture(seed, height=360, width=640):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def film(picture, right=0.0, down=0.0, zoom=0.0, clockwise=0.0, count=9, size=(320, 180), path=None):
    """The view's whole move, in its widths, its heights, the log of its magnification, and radians."""
    image, (width, height), frames = Image.fromarray(picture), size, []
    base = 0.6 * min(image.width / width, image.height / height)
    for at in np.linspace(-0.5, 0.5, count) if path is None else path:
        scale = base * math.exp(-zoom * at)
        cos, sin = scale * math.cos(clockwise * at), scale * math.sin(clockwise * at)
        x, y = image.width / 2 + right * at * width * base, image.height / 2 + down * at * height * base
        to_source = cos, -sin, x - (cos * width - sin * height) / 2, sin, cos, y - (sin * width + cos * height) / 2
        frames.append(np.array(image.transform(size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR)))
    return np.stack(frames)


def with_subject(frames, step):
    """A detailed subject over a fifth of the frame, which moves `step` pixels a frame."""
    frames, subject = frames.copy(), texture(9, 120, 96)
    for index, frame in enumerate(frames):
        frame[30:150, 60 + step * index : 156 + step * index] = subject
    return frames
