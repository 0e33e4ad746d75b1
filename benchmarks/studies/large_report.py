"""The cost of a report on three methods of 640 toy videos each: python -m benchmarks.studies.large_report NEW_DIR"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.studies.toy_faults import FAULTS, render_fault
from mev_wan.data import write_video
from mev_wan.evaluation.methods import read_methods
from mev_wan.evaluation.report import write_report
from mev_wan.progress import track
from mev_wan.toy import world
from mev_wan.toy.pixel_judge import judge_toy_videos

VIDEOS = 640
FAULT_RATES = {"poor": 0.7, "fair": 0.3, "good": 0.2}


def main(out: Path) -> None:
    out.mkdir(parents=True)
    timelines, rng = world.held_out_timelines(VIDEOS), np.random.default_rng(0)
    for name, rate in FAULT_RATES.items():
        videos = [out / "videos" / name / f"{index}.mp4" for index in range(VIDEOS)]
        for video, timeline in zip(track(videos, name), timelines, strict=True):
            fault = FAULTS[rng.integers(1, len(FAULTS)) if rng.random() < rate else 0]
            write_video(video, render_fault(timeline, fault, rng), world.FPS)
        judge_toy_videos(videos, timelines, out / name)
    start = time.process_time()
    write_report(out / "report", read_methods({name: out / name for name in FAULT_RATES}))
    size = (out / "report" / "index.html").stat().st_size
    print(f"{time.process_time() - start:.1f} CPU seconds, for a page of {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
