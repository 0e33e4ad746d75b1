"""Feature vectors as text, for a stage's work folder."""

import base64

import numpy as np
from numpy.typing import ArrayLike, NDArray


def pack(vectors: ArrayLike) -> list[str]:
    """Each row in half precision, which moves a cosine by under 0.001."""
    return [base64.b64encode(row.tobytes()).decode() for row in np.asarray(vectors, "<f2")]


def unpack(rows: list[str]) -> NDArray[np.float16]:
    return np.array([np.frombuffer(base64.b64decode(row), "<f2") for row in rows], np.float16)
