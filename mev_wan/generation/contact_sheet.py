"""Several tries of one timeline in one picture, to choose from."""

import logging
import textwrap
from collections.abc import Sequence
from io import BytesIO
from itertools import count, groupby

from PIL import Image, ImageDraw, ImageFont

from mev_wan.data.video.media import find_media
from mev_wan.data.video.read import frames_at
from mev_wan.files.atomic import atomic_path
from mev_wan.generation.plan import VideoJob

COLUMNS = 8
CELL, LABEL, HEADER, GAP = 176, 96, 84, 4  # pixels
PAPER, INK, FAINT = "#17181b", "#e8e8ea", "#9a9ca4"


def draw_contact_sheets(jobs: Sequence[VideoJob], seeds: int, overwrite: bool) -> None:
    """One for each timeline whose tries are all among the jobs. With several ranks, none may have them all."""
    for stem, group in groupby(jobs, lambda job: job.target.stem.rpartition("-seed")[0]):
        if len(tries := list(group)) == seeds:
            sheet, name = _draw(tries), f"{stem}-seeds-{tries[0].seed}-{tries[-1].seed}"
            paths = (tries[0].target.with_name(f"{name}.png" if n == 1 else f"{name}_{n}.png") for n in count(1))
            path = next(path for path in paths if overwrite or not path.exists() or path.read_bytes() == sheet)
            with atomic_path(path) as draft:
                draft.write_bytes(sheet)
            logging.getLogger(__name__).info("The seeds are side by side in %s", path)


def _draw(jobs: Sequence[VideoJob]) -> bytes:
    """A PNG with a row for each seed. Above each column stand its time and what should be happening then."""
    (timeline,), sampling = jobs[0].request.timelines, jobs[0].request.settings.sampling
    shares = [(column + 0.5) / COLUMNS for column in range(COLUMNS)]
    height = max(1, CELL * sampling.height // sampling.width)
    sheet = Image.new("RGB", (LABEL + COLUMNS * (CELL + GAP), HEADER + len(jobs) * (height + GAP)), PAPER)
    draw, font, seconds = ImageDraw.Draw(sheet), ImageFont.load_default(14), sampling.num_frames / sampling.fps
    for column, share in enumerate(shares):
        left, time = LABEL + column * (CELL + GAP), share * timeline.duration
        captions = "; ".join(event.caption for event in timeline.events if event.start <= time < event.end)
        draw.text((left, 6), f"{share * seconds:.1f} s", FAINT, font)
        draw.text((left, 26), textwrap.fill(captions, 24, max_lines=3, placeholder="…"), INK, font)
    for row, job in enumerate(jobs):
        top = HEADER + row * (height + GAP)
        draw.text((10, top + height // 2), f"seed {job.seed}", INK, font, anchor="lm")
        for column, frame in enumerate(frames_at(find_media(job.target), [share * seconds for share in shares])):
            sheet.paste(Image.fromarray(frame).resize((CELL, height)), (LABEL + column * (CELL + GAP), top))
    sheet.save(file := BytesIO(), "PNG")
    return file.getvalue()
