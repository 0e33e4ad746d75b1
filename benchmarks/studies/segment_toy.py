"""The embedded segmenter on toy takes: python -m benchmarks.studies.segment_toy [--takes N] [--seed N]

Its settings were chosen on 60 training takes of seed 0. These takes' sequences of captions are held out from those.
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mev_wan.annotation.marks import spans_of
from mev_wan.annotation.segmenting.compare import line_up
from mev_wan.annotation.segmenting.metrics import BoundaryScores
from mev_wan.annotation.stage import read_input
from mev_wan.cli import main as mev_wan
from mev_wan.data import Take, write_annotations, write_video
from mev_wan.toy import world


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--takes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    takes = [Take(f"toy-{index}", world.random_timeline(rng, held_out=True)) for index in range(arguments.takes)]
    with TemporaryDirectory() as scratch:
        truth, found = Path(scratch, "truth.json"), Path(scratch, "embedded.json")
        for take in takes:
            write_video(Path(scratch, f"{take.id}.mp4"), world.render(take.timeline, rng), world.FPS)
        write_annotations(truth, takes)
        mev_wan(["dataset", "segment", scratch, "--out", str(found)])
        mev_wan(["dataset", "compare", str(truth), str(found)])
        _, segmenters = line_up(takes, {"embedded": read_input(found)})
    for name, videos in segmenters.items():  # half a second is lenient in a take of three
        strict = BoundaryScores(0.125)
        for take in takes:
            strict.update(videos[take.id], spans_of(take))
        print(f"{name}: boundary F1 at 0.125 s {strict.compute()['boundary_f1@0.125s']:.3f}")


if __name__ == "__main__":
    main()
