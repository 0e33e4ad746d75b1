"""How far a vision-language judge agrees with the pixel judge, on clean toy videos and on each planted fault.

    python -m benchmarks.judge_agreement OUT [--judge local:REPO] [--timelines N]

Answers are kept in OUT, so a rerun with more timelines pays only for the new ones.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import numpy as np

from mev_wan.data import write_video
from mev_wan.evaluation import Judgement, VideoResult
from mev_wan.evaluation.statistics.agreement import Pair, kappa
from mev_wan.evaluation.statistics.intervals import Bootstrap
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.faults import FAULTS, render_fault
from mev_wan.toy.protocol import judge_toy_videos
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
    parser.add_argument("--timelines", type=int, default=3, help="each makes five videos; 0 skips the model")
    parser.add_argument("--pixel-timelines", type=int, default=128, help="for the pixel judge's own table")
    arguments = parser.parse_args()

    print(f"The pixel judge on {arguments.pixel_timelines} timelines")
    print_scores(judge_toy_videos(*write_videos(arguments.out, arguments.pixel_timelines), arguments.out / "pixel"))
    if arguments.timelines:
        videos = write_videos(arguments.out, arguments.timelines)
        truth = judge_toy_videos(*videos, arguments.out / "truth")
        started = time.process_time()
        results = judge_toy_videos(*videos, arguments.out / "model", open_model(arguments.judge))
        failed = sum(result.failure is not None for result in results)
        print(f"{arguments.judge}: {len(results)} videos, {failed} failed, {time.process_time() - started:.0f} CPU s")
        print_scores(results)
        print_agreement(truth, results)


def write_videos(out: Path, count: int) -> tuple[list[Path], list[Timeline]]:
    videos, timelines = [], []
    for index, timeline in enumerate(world.held_out_timelines(count)):
        for fault in FAULTS:
            videos.append(out / "videos" / f"{index:03d}-{fault}.mp4")
            timelines.append(timeline)
            if not videos[-1].exists():
                write_video(videos[-1], render_fault(timeline, fault, np.random.default_rng(index)), world.FPS)
    return videos, timelines


def print_scores(results: list[VideoResult]) -> None:
    print("| fault | EEA | EOA | TGA | BTC |")
    for first, fault in enumerate(FAULTS):
        columns = zip(*(result.scores for result in results[first :: len(FAULTS)] if result.scores), strict=True)
        print("", fault, *(f"{fmean(column):.2f}" for column in columns), "", sep=" | ")


def print_agreement(truth: list[VideoResult], results: list[VideoResult]) -> None:
    print("| verdict | units | the same | κ | pixel judge's mean | model's mean |")
    for name, units in UNITS.items():
        pairs = [
            Pair(str(index // len(FAULTS)), float(first), float(second))
            for index, (known, result) in enumerate(zip(truth, results, strict=True))
            if known.judgement and result.judgement
            for first, second in zip(units(known.judgement), units(result.judgement), strict=True)
        ]
        if pairs:
            _, firsts, seconds = zip(*pairs, strict=True)
            same, agreement = fmean(pair.first == pair.second for pair in pairs), kappa(pairs, Bootstrap()).value
            cells = ("undefined" if x is None else f"{x:.2f}" for x in (same, agreement, fmean(firsts), fmean(seconds)))
            print("", name, len(pairs), *cells, "", sep=" | ")


if __name__ == "__main__":
    main()
