"""Toy takes as a picture: a timeline's events, and under them each take's frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mev_wan.data import read_video
from mev_wan.files.atomic import atomic_path
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import judge

CELL, COLUMNS, MARGIN, LINE = 72, 16, 16, 30
WIDTH = CELL * COLUMNS
PAPER, INK, RIGHT, WRONG = "#17181b", "#e8e8ea", "#4a4c54", "#ff8a3d"
FONT = ImageFont.load_default(17)


class Row(NamedTuple):
    title: str
    timeline: Timeline
    video: Path


def draw_filmstrip(path: Path, rows: Sequence[Row]) -> None:
    """A timeline is drawn above the first row that has it. Orange marks the frames that show another event."""
    image = Image.new("RGB", (WIDTH + 2 * MARGIN, len(rows) * (3 * LINE + CELL + 2 * MARGIN)), PAPER)
    draw, top, drawn = ImageDraw.Draw(image), MARGIN, None
    for title, timeline, video in rows:
        if timeline != drawn:
            draw_timeline(draw, timeline, top, WIDTH)
            top, drawn = top + 2 * LINE, timeline
        frames = read_video(video, world.FPS)
        verdicts = judge(frames, timeline).right
        draw.text((MARGIN, top + 3), f"{title}: {sum(verdicts)} of {len(verdicts)} frames right", INK, FONT)
        for column in range(COLUMNS):
            frame = frames[int((column + 0.5) / COLUMNS * len(frames))]
            image.paste(Image.fromarray(frame).resize((CELL - 2, CELL - 2)), (MARGIN + column * CELL, top + LINE))
        edges, bottom = np.linspace(MARGIN, MARGIN + WIDTH - 2, len(verdicts) + 1), top + LINE + CELL
        for left, right, is_right in zip(edges[:-1], edges[1:], verdicts, strict=True):
            draw.rectangle((left, bottom + 1, right, bottom + 6), RIGHT if is_right else WRONG)
        top = bottom + MARGIN
    with atomic_path(path) as draft:
        image.crop((0, 0, image.width, top + 6)).save(draft, optimize=True)


def draw_timeline(draw: ImageDraw.ImageDraw, timeline: Timeline, top: int, width: int) -> None:
    for event in timeline.events:
        left, right = (MARGIN + width * time / timeline.duration for time in (event.start, event.end))
        colour = world.CAPTIONS[event.caption][0]
        draw.text((left, top), f"{event.start:.2f} s", INK, FONT)
        draw.rectangle((left, top + 24, right - 3, top + 24 + LINE), world.COLOURS[colour])
        ink = "white" if colour in ("red", "blue") else "black"
        draw.text(((left + right) / 2, top + 24 + LINE / 2), event.caption, ink, FONT, anchor="mm")
