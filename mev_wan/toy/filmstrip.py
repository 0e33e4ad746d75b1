"""One timeline as a picture: its events, and under them each method's frames."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mev_wan.data import read_video
from mev_wan.files.atomic import atomic_path
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.experiment import Method

CELL, COLUMNS, MARGIN, LINE = 72, 16, 16, 30
WIDTH = CELL * COLUMNS
PAPER, INK, RIGHT, WRONG = "#17181b", "#e8e8ea", "#4a4c54", "#ff8a3d"


def draw_filmstrip(path: Path, timelines: list[Timeline], methods: list[Method]) -> None:
    """Draws the first timeline of three events, or else the first of all."""
    index = next((n for n, timeline in enumerate(timelines) if len(timeline.events) == 3), 0)
    timeline = timelines[index]
    row_height = LINE + CELL + MARGIN
    image = Image.new("RGB", (WIDTH + 2 * MARGIN, 2 * MARGIN + 2 * LINE + len(methods) * row_height), PAPER)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(17)

    for event in timeline.events:
        left, right = (MARGIN + WIDTH * time / timeline.duration for time in (event.start, event.end))
        colour = world.CAPTIONS[event.caption][0]
        draw.text((left, MARGIN), f"{event.start:.2f} s", INK, font)
        draw.rectangle((left, MARGIN + 24, right - 3, MARGIN + 24 + LINE), world.COLOURS[colour])
        ink = "white" if colour in ("red", "blue") else "black"
        draw.text(((left + right) / 2, MARGIN + 24 + LINE / 2), event.caption, ink, font, anchor="mm")

    for row, method in enumerate(methods):
        top, verdicts = MARGIN + 2 * LINE + row * row_height + 6, method.verdicts[index].right
        draw.text((MARGIN, top + 3), f"{method.title}: {sum(verdicts)} of {len(verdicts)} frames right", INK, font)
        frames = read_video(method.videos[index], world.FPS)
        for column in range(COLUMNS):
            frame = frames[int((column + 0.5) / COLUMNS * len(frames))]
            image.paste(Image.fromarray(frame).resize((CELL - 2, CELL - 2)), (MARGIN + column * CELL, top + LINE))
        edges, bottom = np.linspace(MARGIN, MARGIN + WIDTH - 2, len(verdicts) + 1), top + LINE + CELL
        for left, right, is_right in zip(edges[:-1], edges[1:], verdicts, strict=True):
            draw.rectangle((left, bottom + 1, right, bottom + 6), RIGHT if is_right else WRONG)
    with atomic_path(path) as draft:
        image.save(draft, optimize=True)
