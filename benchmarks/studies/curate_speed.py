"""The statistical filter's speed on copies of one clip: python -m benchmarks.studies.curate_speed CLIP [--copies N]"""

import resource
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import Media


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--copies", type=int, default=20)
    arguments = parser.parse_args()
    seconds = arguments.copies * video_seconds(Media(arguments.clip))
    with TemporaryDirectory() as scratch:
        for number in range(arguments.copies):
            shutil.copyfile(arguments.clip, Path(scratch, f"{number}{arguments.clip.suffix}"))
        command = [sys.executable, "-m", "mev_wan", "dataset", "curate", scratch, "--out", f"{scratch}/kept.json"]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        wall = time.perf_counter() - started
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{seconds:.1f} s of video, the whole command: {wall:.1f} s ({seconds / wall:.1f}× real time)")
    print(f"{cpu:.1f} CPU s ({seconds / cpu:.1f}× real time for each core)")


if __name__ == "__main__":
    main()
