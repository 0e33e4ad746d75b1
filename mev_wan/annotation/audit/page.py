"""The page that shows a matching frame from each video of a pair, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from PIL import Image

from mev_wan.annotation.answer_sheets import short_digest
from mev_wan.annotation.audit.search import Pair
from mev_wan.annotation.clips import fitted_size
from mev_wan.data import Footage, Splits, Take
from mev_wan.files.atomic import atomic_path
from mev_wan.progress import track

LONG_SIDE = 400  # pixels
PICTURES = "pictures"


class Side(NamedTuple):
    video: str
    split: str
    time: float
    picture: str


class Video(NamedTuple):
    take: Take
    times: Sequence[float]  # of its features
    content: object  # changes when its pixels do


def render_page(
    folder: Path, pairs: Sequence[tuple[str, Pair]], videos: Mapping[str, Video], footage: Footage, splits: Splits
) -> str:
    """Each pair comes with its number on the sheet. The pictures go under `folder`, where the page belongs."""

    def side(id: str, frame: int) -> Side:
        take, times, content = videos[id]
        name = f"{PICTURES}/{short_digest(content, times[frame])}.jpg"
        if not (folder / name).exists():
            (pixels,) = footage.read(take, [times[frame]], *fitted_size(footage, take, LONG_SIDE))
            with atomic_path(folder / name) as draft:
                Image.fromarray(pixels).save(draft, quality=85)
        return Side(id, splits.of(id), times[frame], name)

    rows = [
        (number, pair, [side(pair.first, pair.frames[0]), side(pair.second, pair.frames[1])])
        for number, pair in track(pairs, "Drawing pairs", delay=2)
    ]
    environment = Environment(loader=PackageLoader("mev_wan.annotation.audit", ""), autoescape=True)
    return environment.get_template("page.html").render(rows=rows)
