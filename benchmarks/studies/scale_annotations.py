"""CPU time and peak memory to read, split and group ten times MEV.

Every field of MEV's schema is filled, at the release's caption lengths. Each format is measured in a fresh process.
Run `python -m benchmarks.studies.scale_annotations`.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from mev_wan.data import EventRecord, Take, read_annotations, update_splits, write_annotations
from mev_wan.timeline import Event, event_groups

WORDS = ["the", "a", "woman", "man", "slowly", "turns", "towards", "bright", "kitchen", "window", "and", "lifts", "cup"]
DESCRIPTIONS = ["background", "theme", "style", "shot_type", "camera_movement", "lighting", "atmosphere"]
FLAGS = ["has_appearance", "has_disappearance", "has_camera_motion", "has_focus_shift", "is_multi_person"]
FLAGS += ["has_environmental_change", "has_occlusion", "has_lighting_change", "has_animal", "is_cooking"]
SCORES = ["subject_consistency", "background_consistency", "temporal_flickering", "motion_smoothness"]
SCORES += ["imaging_quality", "aesthetic_quality"]
CAMERA = ["static", "static", "static", "pan-left", "pan-right", "truck-left", "zoom-in"]


def synthetic_takes(events: int) -> Iterator[Take]:
    rng = random.Random(0)

    def text(words: int) -> str:
        ending = "’s." if rng.random() < 0.02 else "."  # real captions are not all ASCII
        return " ".join(rng.choices(WORDS, k=round(words * rng.uniform(0.7, 1.3)))) + ending

    while events > 0:
        count = min(events, 21, 2 + int(rng.expovariate(0.625)))  # 3.15 on average, as in the release
        events -= count
        uuid, start, quality, pairs = f"{rng.getrandbits(144):036x}", 0.0, rng.uniform(0.5, 0.9), []
        for number in range(1, count + 1):
            event = Event(text(22), start, round(start + rng.uniform(1, 9.5), 3))
            fields = {"event_id": number, "duration": event.duration, "filename": f"{uuid}_event{number}.mp4"}
            fields |= {
                "focus_object": text(2),
                "camera_motion_label": rng.choice(CAMERA),
                "camera_motion_desc": text(9),
            }
            fields |= {flag: rng.random() < (rank + 1) / 20 for rank, flag in enumerate(FLAGS)}
            fields["vbench_scores"] = {name: quality + rng.gauss(0, 0.02 * (n + 1)) for n, name in enumerate(SCORES)}
            pairs.append((event, EventRecord(fields=fields)))
            start = event.end
        prompt = {name: text(5) for name in DESCRIPTIONS} | {"subject_profile": text(20)}
        prompt |= {"short_caption": text(20), "middle_caption": text(80), "long_caption": text(200)}
        yield Take.from_events(uuid, prompt["short_caption"], pairs, {"total_events": count, "global_prompt": prompt})


def write(path: Path, events: int) -> None:
    takes = list(synthetic_takes(events))
    if path.suffix != ".json":  # the release's tables carry only these of the global fields
        for take in takes:
            for name in (*DESCRIPTIONS[1:], "middle_caption", "long_caption"):
                del take.fields["global_prompt"][name]
    write_annotations(path, takes)


def measure(path: Path) -> dict[str, float]:
    clock = [time.process_time()]
    takes = read_annotations(path)
    clock.append(time.process_time())
    with TemporaryDirectory() as scratch:
        update_splits(Path(scratch) / "splits.json", takes)
    clock.append(time.process_time())
    groups = [group for take in takes for group in event_groups(take.timeline)]
    clock.append(time.process_time())
    steps = {name: round(clock[index + 1] - clock[index], 2) for index, name in enumerate(("read", "split", "group"))}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "file_mb": round(path.stat().st_size / 1e6),
        "events": sum(len(take.records) for take in takes),
        "groups": len(groups),
        **steps,
        "cpu_seconds": round(clock[-1] - clock[0], 2),
        "peak_mb": round(peak / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=250_000)
    parser.add_argument("--formats", nargs="+", default=["json", "csv", "parquet"], choices=["json", "csv", "parquet"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here, and reuse them")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        write(arguments.write, arguments.events)
    elif arguments.measure:
        print(arguments.measure.suffix[1:], json.dumps(measure(arguments.measure)))
    else:
        with TemporaryDirectory() as scratch:
            for suffix in arguments.formats:
                path = (arguments.keep or Path(scratch)) / f"{arguments.events}.{suffix}"
                command = [sys.executable, "-m", "benchmarks.studies.scale_annotations", f"--events={arguments.events}"]
                for step in ["measure"] if path.exists() else ["write", "measure"]:
                    subprocess.run([*command, f"--{step}={path}"], check=True)


if __name__ == "__main__":
    main()
