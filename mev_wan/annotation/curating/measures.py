"""The statistical filter: a video's statistics and cuts, from one pass over its frames, and the limits on them."""

import math
from threading import Event

import numpy as np
from pydantic import BaseModel

from mev_wan.annotation.motion import Flow, Step
from mev_wan.data.video.decoding import timed_frames
from mev_wan.data.video.media import Media
from mev_wan.data.video.picture import Picture
from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.options import option

VERSION = 1  # of the measures below: saved ones are reused only while it stays
CUT_PIXELS = 256 * 144  # about what PySceneDetect itself scales to
SHARPNESS_PIXELS = 640 * 360
FLOW_FPS, SHARPNESS_FPS = 8, 2
NOISE = 6  # grey levels


class Measures(BaseModel):
    seconds: float
    height: int
    width: int
    motion: float  # frames' widths a second
    sharpness: float  # variance of the Laplacian
    brightness: float  # 0 to 255
    cuts: list[float]


class Limits(BaseModel, frozen=True):
    min_seconds: float = option(2, "the shortest video")
    max_seconds: float = option(600, "the longest video")
    min_side: float = option(360, "the shorter side, in pixels")
    min_motion: float = option(0.005, "speed of the fastest twentieth of the picture, in its widths a second")
    min_sharpness: float = option(15, "variance of the Laplacian at 360p")
    min_brightness: float = option(25, "mean grey level, 0 to 255")
    max_brightness: float = option(230, "mean grey level, 0 to 255")
    max_cuts: float = option(0, "cuts between shots; a single take has none")

    def model_post_init(self, context: object) -> None:
        for name, value in self:
            if not value >= 0:
                raise InputError(f"{name} must be 0 or more, not {value}")
        for name in ("seconds", "brightness"):
            if getattr(self, f"min_{name}") > getattr(self, f"max_{name}"):
                raise InputError(f"min_{name} is above max_{name}, so no video could pass")

    def length_faults(self, seconds: float) -> dict[str, str]:
        if seconds > self.max_seconds:
            return {"too long": f"{seconds:g} s, over {self.max_seconds:g}"}
        return {"too short": f"{seconds:g} s, under {self.min_seconds:g}"} if seconds < self.min_seconds else {}

    def faults(self, found: Measures) -> dict[str, str]:
        """Every limit that a video breaks, as a reason and its detail."""
        side, cuts = min(found.height, found.width), ", ".join(f"{cut:g}" for cut in found.cuts)
        checks = {
            "low resolution": (side < self.min_side, f"{side} pixels, under {self.min_side:g}"),
            "static": (found.motion < self.min_motion, f"motion {found.motion:g}, under {self.min_motion:g}"),
            "blurred": (found.sharpness < self.min_sharpness, f"{found.sharpness:g}, under {self.min_sharpness:g}"),
            "dark": (found.brightness < self.min_brightness, f"{found.brightness:g}, under {self.min_brightness:g}"),
            "bright": (found.brightness > self.max_brightness, f"{found.brightness:g}, over {self.max_brightness:g}"),
            "cuts": (len(found.cuts) > self.max_cuts, f"at {cuts} s"),
        }
        faults = {reason: detail for reason, (broken, detail) in checks.items() if broken}
        return self.length_faults(found.seconds) | faults


def measure(media: Media, stopping: Event | None = None) -> Measures:
    """Raises `InputError` if the file is damaged. Memory holds one frame, and a number for each."""
    cv2, scenedetect = require("cv2", "annotate"), require("scenedetect", "annotate")
    detector, flow = scenedetect.AdaptiveDetector(min_scene_len=1), Flow()
    starts: list[float] = []
    cuts, speeds, sharpness, brightness = [], [], [], []
    start = flow_time = 0.0
    for index, shown in enumerate(timed_frames(media)):
        if stopping and stopping.is_set():
            raise KeyboardInterrupt
        if index == 0:
            height, width = Picture(None)(shown).shape[:2]
            small, large = (Picture(_within(height, width, area)) for area in (CUT_PIXELS, SHARPNESS_PIXELS))
        starts.append(start)
        frame = small(shown)
        # The detector only counts frames, so any rate will do; the times come from the video's own stamps.
        found = detector.process_frame(scenedetect.FrameTimecode(index, 25.0), cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        cuts += [round(starts[cut.frame_num], 3) for cut in found]
        if _is_sampled(start, shown.until, FLOW_FPS):
            if (step := flow(frame)) and start > flow_time:
                speeds.append(_fastest(step) / (start - flow_time))
            flow_time = start
        if index == 0 or _is_sampled(start, shown.until, SHARPNESS_FPS):
            grey = cv2.cvtColor(large(shown), cv2.COLOR_RGB2GRAY)
            sharpness.append(cv2.Laplacian(grey, cv2.CV_32F).var())
            brightness.append(grey.mean())
        start = shown.until
    return Measures(
        seconds=round(start, 3),
        height=height,
        width=width,
        motion=round(float(np.mean(speeds or [0])), 4),
        sharpness=round(float(np.median(sharpness)), 1),
        brightness=round(float(np.median(brightness)), 1),
        cuts=cuts,
    )


def _fastest(step: Step) -> float:
    """The mean of the fastest twentieth. Flow where the picture has not changed is only the estimator's guess."""
    distances = (np.linalg.norm(step.flow, axis=-1) * (step.change > NOISE)).ravel()
    count = len(distances) // 20
    return float(np.partition(distances, -count)[-count:].mean())


def _is_sampled(start: float, until: float, fps: int) -> bool:
    return math.ceil(start * fps) < until * fps


def _within(height: int, width: int, area: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(area / (height * width)))
    return max(1, round(height * scale)), max(1, round(width * scale))
