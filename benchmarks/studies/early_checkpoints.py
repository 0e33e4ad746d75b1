"""Whether an adapter is ever worse than none: nano's checkpoints on few clips and on many, under two recipes.

python -m benchmarks.studies.early_checkpoints --out runs/early
"""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks.studies.ablations import curve, right_frames, table
from mev_wan.models.folder import ModelFolder
from mev_wan.toy.experiment import make_cache


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/early"))
    parser.add_argument("--steps", type=int, nargs="+", default=[25, 100, 200, 500], help="at which to score")
    parser.add_argument("--timelines", type=int, default=96)
    arguments = parser.parse_args()

    nano, out, curves = ModelFolder.find("nano"), arguments.out, {}
    for takes in (20, 768):
        cache = make_cache(nano, out / str(takes), takes)
        for recipe in ("nano", "wan-1.3b"):
            run = curve(nano, cache, out / f"{recipe}-{takes}", [recipe], arguments.steps, arguments.timelines)
            curves[f"`{recipe}`, {takes} clips"] = [run]
    print(table(curves, right_frames(nano, None, arguments.timelines, out / "untrained")))


if __name__ == "__main__":
    main()
