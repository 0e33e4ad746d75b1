"""What the audit makes of altered copies of real clips. Run `python -m benchmarks.studies.audit_copies CLIP...`.

The clips must be unrelated. Each is copied in every way below, and each copy is compared with every other video.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mev_wan.annotation.audit.search import THRESHOLD, audit_encoder, find_pairs, video_features
from mev_wan.annotation.stage import unpack
from mev_wan.data import Footage, Take, read_video, write_video
from mev_wan.progress import track
from mev_wan.timeline import Event, Timeline

FPS = 8
Frames = NDArray[np.uint8]


def rescaled(frames: Frames, scale: float) -> Frames:
    size = round(frames.shape[2] * scale), round(frames.shape[1] * scale)
    return np.stack([np.asarray(Image.fromarray(frame).resize(size)) for frame in frames])


def cropped(frames: Frames, start: float, end: float) -> Frames:
    height, width = frames.shape[1:3]
    return frames[:, int(start * height) : int(end * height), int(start * width) : int(end * width)]


def trimmed(frames: Frames) -> Frames:
    """The middle, shifted so that its sampled frames fall between the original's."""
    first = FPS * (len(frames) // 4 // FPS) + FPS // 2 if len(frames) > 2 * FPS else len(frames) // 3
    return frames[first : first + max(2, len(frames) // 2)]


COPIES: dict[str, tuple[Callable[[Frames], Frames], int]] = {  # the change, and the quality as H.264's CRF
    "re-encoded": (lambda frames: frames, 35),
    "rescaled": (lambda frames: rescaled(frames, 0.5), 23),
    "cropped": (lambda frames: cropped(frames, 0.1, 0.9), 23),
    "corner": (lambda frames: cropped(frames, 0, 0.7), 23),
    "trimmed": (trimmed, 23),
    "all-at-once": (lambda frames: rescaled(cropped(trimmed(frames), 0.1, 0.9), 0.5), 30),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+")
    clips, encoder = parser.parse_args().clips, audit_encoder()
    with TemporaryDirectory() as scratch:
        for number, clip in enumerate(track(clips, "Copying")):
            Path(scratch, f"{number} original{clip.suffix}").symlink_to(clip.absolute())
            frames = read_video(clip, FPS)
            for name, (change, crf) in COPIES.items():
                copy = change(frames)
                even = copy[:, : copy.shape[1] // 2 * 2, : copy.shape[2] // 2 * 2]
                write_video(Path(scratch, f"{number} {name}.mp4"), even, FPS, crf)
        footage, timeline = Footage(scratch), Timeline("", [Event("anything", 0, 1)])
        takes = [Take(path.stem, timeline) for path in Path(scratch).iterdir()]
        features = {
            take.id: unpack(video_features(footage, take, encoder)["vectors"]) for take in track(takes, "Encoding")
        }

    def best(first: str, second: str) -> float:
        if not (len(features[first]) and len(features[second])):
            return float("nan")
        return float((features[first].astype(float) @ features[second].astype(float).T).max())

    flagged = {frozenset(pair[:2]) for pair in find_pairs(features)}
    for name in COPIES:
        pairs = [(f"{number} original", f"{number} {name}") for number in range(len(clips))]
        found = sum(frozenset(pair) in flagged for pair in pairs)
        print(f"{name:<12} {found} of {len(pairs)} found; best cosines", *(f"{best(*pair):.2f}" for pair in pairs))
    unrelated = [(a, b) for a in features for b in features if a.split()[0] < b.split()[0]]
    wrong = sum(frozenset(pair) in flagged for pair in unrelated)
    highest = np.nanmax([best(*pair) for pair in unrelated])
    print(f"unrelated    {wrong} of {len(unrelated)} flagged at {THRESHOLD}; highest cosine {highest:.2f}")


if __name__ == "__main__":
    main()
