"""Small videos, and questions about them."""

import numpy as np
from pydantic import BaseModel

from mev_wan.data import write_video
from mev_wan.vlm import Question


class Echo(BaseModel):
    said: str


def ramp(path, first=0):
    """Two seconds at 10 fps. Frame i has the grey level first + 10·i."""
    levels = first + 10 * np.arange(20, dtype=np.uint8)
    write_video(path, np.broadcast_to(levels[:, None, None, None], (20, 32, 48, 3)), fps=10, crf=1)
    return path


def ask_for(words, video, **changes):
    return Question(**{"prompt": words, "schema": Echo, "video": video, "fps": 2} | changes)


def echo(call):
    return {"said": call.prompt}
