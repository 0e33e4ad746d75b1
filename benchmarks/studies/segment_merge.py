"""CPU seconds and peak memory of `merge` and `compare`, on three made-up annotators of many videos."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path


def write_annotator(folder: Path, name: str, videos: int, events: int) -> None:
    """As one JSON file, and as a folder of LosslessCut's projects. Each misses a tenth of the boundaries."""
    (folder / name).mkdir()
    chance, entries = random.Random(name), {}
    for video in (f"{number}.mp4" for number in range(videos)):
        marks = [round(5 * step + chance.gauss(0, 0.2), 3) for step in range(1, events) if chance.random() < 0.9]
        spans = list(pairwise([0, *marks, 5 * events]))
        entries[video] = {"timestamps": spans, "sentences": [f"step {start:.0f}" for start, _ in spans]}
        segments = "".join(f"    {{\n      start: {a},\n      end: {b},\n      name: '',\n    }},\n" for a, b in spans)
        project = f"{{\n  version: 1,\n  mediaFileName: '{video}',\n  cutSegments: [\n{segments}  ],\n}}"
        (folder / name / f"{video}-proj.llc").write_text(project)
    (folder / f"{name}.json").write_text(json.dumps(entries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=8016)
    parser.add_argument("--events", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in "abc":
            write_annotator(Path(folder), name, arguments.videos, arguments.events)
        for line in ("merge a.json b.json c.json --out 1.json", "merge a b c --out 2.json", "compare a.json b.json"):
            words = [sys.executable, "-m", "mev_wan", "dataset", *line.split()]
            _, status, usage = os.wait4(subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
            cost = f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss >> 10} MB"
            print(f"{line}: {'failed' if status else cost}", flush=True)


if __name__ == "__main__":
    main()
