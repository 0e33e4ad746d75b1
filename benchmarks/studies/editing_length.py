"""The seconds that making and editing a video take on nano, by its length: python -m benchmarks.studies.editing_length

Each call is `mev_wan.generate` with a loaded pipeline, from the timeline to the mp4. Events last one second.
"""

import logging
import time
from argparse import ArgumentParser
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mev_wan import Event, Keyframe, MEVWanPipeline, Timeline, generate
from mev_wan.progress import track
from mev_wan.toy.world import CAPTIONS, PROMPT, render


def story(seconds: int) -> Timeline:
    captions = islice(cycle(CAPTIONS), 0, 5 * seconds, 5)
    return Timeline(PROMPT, [Event(caption, n, n + 1) for n, caption in enumerate(captions)])


def edits(seconds: int) -> dict[str, Timeline]:
    timeline, middle = story(seconds), seconds // 2
    events = list(timeline.events)
    events[middle] = replace(events[middle], caption="the yellow ball moves left")
    picture = render(story(1), np.random.default_rng(0))[0]
    return {
        "a caption changed": replace(timeline, events=tuple(events)),
        "a keyframe added": replace(timeline, keyframes=(Keyframe(middle + 0.5, picture),)),
        "two seconds added": story(seconds + 2),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, nargs="+", default=[3, 60, 600])
    parser.add_argument("--repeats", type=int, default=5, help="of each edit; the whole video is made once")
    arguments, pipe = parser.parse_args(), MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    logging.disable(logging.WARNING)

    def timed(timeline: Timeline, out: Path, **options: Any) -> float:
        start = time.perf_counter()
        generate(timeline, out, model=pipe, overwrite=True, **options)
        return time.perf_counter() - start

    with TemporaryDirectory() as folder:
        source, edited = Path(folder, "source.mp4"), Path(folder, "edited.mp4")
        timed(story(3), source)
        for seconds in track(arguments.seconds, "Timing"):
            row = {"all of it": timed(story(seconds), source)}
            for name, timeline in edits(seconds).items():
                row[name] = median(timed(timeline, edited, from_video=source) for _ in range(arguments.repeats))
            print(f"{seconds} s: " + ", ".join(f"{name} {cost:.2f}" for name, cost in row.items()))


if __name__ == "__main__":
    main()
