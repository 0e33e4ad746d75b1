"""How each way of sampling scores on nano: binding without training, few steps, long takes and given frames.

python -m benchmarks.studies.nano_sampling
"""

from argparse import ArgumentParser
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mev_wan.generation.load import load_pipeline
from mev_wan.generation.run import sample_frames
from mev_wan.models.folder import ModelFolder
from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import judge, score, track_ball
from mev_wan.toy.pixel_judge import JUMP
from mev_wan.toy.seams import MODES, remake_videos, score_seams


class Row(NamedTuple):
    binding: str  # "flat", "training-free" or "adapter"
    frames: int = world.NUM_FRAMES
    self_attention: str = "auto"
    preset: str = "exact"
    events: int | None = None  # by default, as many to a second as in training
    model: str = "nano"


ROWS = [
    *(Row(binding) for binding in ("flat", "training-free", "adapter")),
    *(Row(binding, model="nano-turbo") for binding in ("flat", "training-free", "adapter")),
    *(Row(binding, preset="fast") for binding in ("training-free", "adapter")),
    *(Row(binding, 197, mode) for binding in ("training-free", "adapter") for mode in ("dense", "windowed")),
    Row("adapter", 197, "windowed", "fast"),
    Row("adapter", 197),  # in pieces
    *(Row("adapter", 961, mode, events=21) for mode in ("dense", "windowed", "auto")),
]


def timelines(row: Row, count: int, seed: int) -> list[Timeline]:
    """Held-out timelines, end to end for a longer take."""
    takes = round(row.frames / world.NUM_FRAMES)
    shorts = world.held_out_timelines(count * takes, seed)
    joined = []
    for first in range(0, len(shorts), takes):
        events = [event for timeline in shorts[first : first + takes] for event in timeline.events][: row.events]
        spans = pairwise(accumulate((event.duration for event in events), initial=0.0))
        joined.append(Timeline(world.PROMPT, [Event(e.caption, *span) for e, span in zip(events, spans, strict=True)]))
    return joined


def measure(row: Row, count: int, seed: int) -> str:
    pipe = load_pipeline(ModelFolder.find(row.model))
    if row.binding == "adapter":
        pipe.load_event_adapter("nano")
    options = {
        "num_frames": row.frames,
        "flat": row.binding == "flat",
        "self_attention": row.self_attention,
        "preset": row.preset,
    }
    requests = [(timeline, options | {"seed": n}) for n, timeline in enumerate(timelines(row, count, seed))]
    videos = dict(sample_frames(pipe, requests))
    result = score([judge(frames, requests[index][0]) for index, frames in videos.items()])
    moves = np.linalg.norm(np.diff([track_ball(frames).centres for frames in videos.values()], axis=1), axis=2)
    figures = f"{result.right_frames:.1%}", f"{result.tga:.3f}", f"{(moves > JUMP).mean():.1%}"
    return f"| {' | '.join(map(str, [row.model, *row[:4], count, *figures]))} |"


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--timelines", type=int, default=128, help="at 49 frames; longer takes get as many frames")
    parser.add_argument("--seed", type=int, default=0, help="of the draw of timelines")
    arguments = parser.parse_args()
    print("| model | binding | frames | self-attention | preset | videos | right frames | TGA | frames with a jump |")
    print("|---" * 9 + "|")
    for row in ROWS:
        count = max(1, round(arguments.timelines * world.NUM_FRAMES / row.frames))
        print(measure(row, count, arguments.seed), flush=True)
    pipe = load_pipeline(ModelFolder.find("nano"))
    pipe.load_event_adapter("nano")
    print("\n| given | right frames | of the new ones | seams with a jump | in the originals |\n" + "|---" * 5 + "|")
    for mode in MODES:
        scores = score_seams(remake_videos(pipe, world.held_out_timelines(arguments.timelines, arguments.seed), mode))
        print(f"| {mode} | {' | '.join(f'{share:.1%}' for share in scores)} |", flush=True)


if __name__ == "__main__":
    main()
