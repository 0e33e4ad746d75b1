"""How far a vision-language judge agrees with the pixel judge, on clean toy videos and on each planted fault.

    python -m benchmarks.studies.judge_agreement OUT [--judge local:REPO] [--timelines N]

Answers are kept in OUT, so a rerun with more timelines pays only for the new ones.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.studies.toy_faults import FAULTS, render_fault
from mev_wan.data import write_video
from mev_wan.evaluation import Judgement, VideoResult
from mev_wan.evaluation.ratings.agreement import RatingPair, kappa
from mev_wan.evaluation.statistics.intervals import Bootstrap
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.pixel_judge import judge_toy_videos
from mev_wan.vlm import open_model

UNITS: dict[str, Callable[[Judgement], Iterable[float]]] = {
    "executed": lambda judged: (verdict.ok for verdict in judged.executed),
    "in order": lambda judged: (verdict.ok for verdict in judged.pairs.values()),
    "grounded": lambda judged: (verdict.ok for verdict in judged.grounded),
    "boundary": lambda judged: (rating.score for rating in judged.boundaries),
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--judge", default="local:HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--timelines", type=int, default=2, help="each makes five videos; 0 skips the model")
    parser.add_argument("--max-events", type=int, default=2, help="in those; an answer grows with their square")
    parser.add_argument("--pixel-timelines", type=int, default=128, help="for the pixel judge's table; 0 skips it")
    arguments = parser.parse_args()

    if arguments.pixel_timelines:
        videos = write_videos(world.held_out_timelines(arguments.pixel_timelines), arguments.out / "all")
        print(f"The pixel judge on {arguments.pixel_timelines} timelines")
        print_scores(judge_toy_videos(*videos, arguments.out / "pixel"))
    if arguments.timelines:
        short = [t for t in world.held_out_timelines(20 * arguments.timelines) if len(t.events) <= arguments.max_events]
        videos = write_videos(short[: arguments.timelines], arguments.out / "short")
        truth = judge_toy_videos(*videos, arguments.out / "truth")
        started = time.process_time()
        results = judge_toy_videos(*videos, arguments.out / "model", open_model(arguments.judge))
        failed = sum(result.failure is not None for result in results)
        print(f"{arguments.judge}: {len(results)} videos, {failed} failed, {time.process_time() - started:.0f} CPU s")
        print_scores(results)
        print_agreement(truth, results)


def write_videos(timelines: list[Timeline], out: Path) -> tuple[list[Path], list[Timeline]]:
    """A video for each timeline and fault, and the timeline of each."""
    videos = []
    for (index, timeline), fault in product(enumerate(timelines), FAULTS):
        videos.append(out / f"{index:03d}-{fault}.mp4")
        write_video(videos[-1], render_fault(timeline, fault, np.random.default_rng(index)), world.FPS)
    return videos, [timeline for timeline in timelines for _ in FAULTS]


def print_scores(results: list[VideoResult]) -> None:
    print("| fault | EEA | EOA | TGA | BTC |")
    for first, fault in enumerate(FAULTS):
        columns = zip(*(result.scores for result in results[first :: len(FAULTS)] if result.scores), strict=True)
        print("", fault, *(f"{fmean(column):.2f}" for column in columns), "", sep=" | ")


def print_agreement(truth: list[VideoResult], results: list[VideoResult]) -> None:
    print("| verdict | units | the same | κ | pixel judge's mean | model's mean |")
    for name, units in UNITS.items():
        pairs = [
            RatingPair(str(index // len(FAULTS)), float(first), float(second))
            for index, (known, result) in enumerate(zip(truth, results, strict=True))
            if known.judgement and result.judgement
            for first, second in zip(units(known.judgement), units(result.judgement), strict=True)
        ]
        if pairs:
            _, firsts, seconds = zip(*pairs, strict=True)
            same, agreement = fmean(pair.first == pair.second for pair in pairs), kappa(pairs, Bootstrap()).value
            cells = (
                "undefined" if x is None else f"{x:z.2f}" for x in (same, agreement, fmean(firsts), fmean(seconds))
            )
            print("", name, len(pairs), *cells, "", sep=" | ")


if __name__ == "__main__":
    main()
