"""Times `write_video` against x264's default preset at CRF 18, and compares their sizes and pictures.

Run `python -m benchmarks.studies.write_speed VIDEO...` on real footage: noise costs an encoder several times as much.
"""

import argparse
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from scipy.ndimage import uniform_filter

from mev_wan.data import read_video, write_video
from mev_wan.data.video.media import Media
from mev_wan.data.video.picture import BT709_MATRIX, SCALER
from mev_wan.data.video.read import frames_at

FPS = 16


def medium(path: Path, frames: np.ndarray, fps: int) -> None:
    options = {"crf": "18", "threads": "4", "x264-params": "cpu-independent=1", "chroma_sample_location": "center"}
    with av.open(path, "w") as container:
        stream, reformatter = container.add_stream("libx264", fps, options=options), VideoReformatter()
        codec = stream.codec_context
        codec.height, codec.width, codec.colorspace = *frames.shape[1:3], BT709_MATRIX
        for index, pixels in enumerate(frames):
            rgb = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = reformatter.reformat(
                rgb, format="yuv420p", dst_colorspace=1, dst_color_range=1, interpolation=SCALER, threads=1
            )
            frame.pts, frame.time_base = index, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


WRITERS: dict[str, Callable[[Path, np.ndarray, int], None]] = {"medium": medium, "ours": write_video}


def errors(original: np.ndarray, decoded: np.ndarray) -> tuple[float, float]:
    """One RGB frame's mean squared error, and its SSIM over 8×8 windows."""
    x, y = original.astype(np.float32), decoded.astype(np.float32)
    mean_x, mean_y, squares, product = (uniform_filter(z, (8, 8, 1)) for z in (x, y, x * x + y * y, x * y))
    means, cross = mean_x**2 + mean_y**2, 2 * mean_x * mean_y
    ssim = (cross + 6.5025) * (2 * product - cross + 58.5225) / ((means + 6.5025) * (squares - means + 58.5225))
    return float(np.mean((x - y) ** 2)), float(ssim.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for video in arguments.videos:
        frames = np.stack(list(frames_at(Media(video), [(index + 0.5) / FPS for index in range(81)], (480, 832))))
        seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in WRITERS}
        with TemporaryDirectory() as scratch:
            for _ in range(arguments.repeats):
                for name, write in WRITERS.items():
                    wall, cpu = time.perf_counter(), time.process_time()
                    write(Path(scratch, f"{name}.mp4"), frames, FPS)
                    seconds[name].append((time.perf_counter() - wall, time.process_time() - cpu))
            for name, times in seconds.items():
                path, (wall, cpu) = Path(scratch, f"{name}.mp4"), np.median(times, 0)
                squared, ssim = np.mean(list(map(errors, frames, read_video(path, FPS))), 0)
                print(
                    f"{video.name} {name:6} {wall:.2f} s, {cpu:.2f} CPU s, {path.stat().st_size / 1e6:.2f} MB, "
                    f"{10 * np.log10(255**2 / squared):.2f} dB, SSIM {ssim:.4f}"
                )


if __name__ == "__main__":
    main()
