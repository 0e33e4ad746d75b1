"""What to measure, what was measured, and its rows in a table. These need no torch."""

import statistics
from collections.abc import Sequence

from pydantic import BaseModel

OURS, STOCK = "ours", "stock"
FULL_DEPTH = 30  # Wan 1.3B's layers
MAX_ERROR = 0.1  # far above bfloat16's rounding over 30 layers: past it, a contender computes something else
COLUMNS = ("contender", "wall time", "range", "rounds", "speed", "device time", "peak memory", "error")
LEGEND = (
    "Times are medians of interleaved rounds after warm-up, on random weights. Speed compares wall times, and above "
    "1× is faster. Device time is how long the GPU's kernels ran, or on a CPU the processor time of all threads. Peak "
    "memory is a contender's own weights, inputs and state, plus the most that one call allocates. The error is "
    "‖result − reference‖ / ‖reference‖, the worst over outputs and gradients."
)


class Trial(BaseModel, frozen=True):
    case: str
    frames: int = 81
    height: int = 480
    width: int = 832
    events: int = 5
    layers: int = FULL_DEPTH
    backward: bool = False
    compiled: bool = False  # whether contenders that need torch.compile take part
    warmups: int = 2  # memory is watched in the last, so the first can compile and make the optimizer's state
    repeats: int = 10
    estimate: float = 1  # seconds, set-up included. It serves the time budget, and is never reported as a result.

    def but(self, **changes: object) -> "Trial":
        return Trial.model_validate(self.model_dump() | changes)

    @property
    def latent_frames(self) -> int:
        return (self.frames - 1) // 4 + 1

    @property
    def tokens_per_frame(self) -> int:
        return (self.height // 16) * (self.width // 16)

    @property
    def tokens(self) -> int:
        return self.latent_frames * self.tokens_per_frame


class Timing(BaseModel, ser_json_inf_nan="strings"):
    """One contender in one trial. With no `seconds`, `reason` says why."""

    name: str
    setting: str = ""
    seconds: list[float] = []  # a call's, in each round
    device_seconds: list[float] = []  # how long the GPU's kernels ran; on a CPU, the processor time of all threads
    stages: dict[str, list[float]] = {}  # the seconds of each, in each round
    peak_bytes: int | None = None
    error: float | None = None  # ‖result − reference‖ / ‖reference‖, the worst over outputs and gradients
    reason: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setting})" if self.setting else self.name

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def device_median(self) -> float:
        return statistics.median(self.device_seconds)

    @property
    def wrong(self) -> bool:
        return self.error is not None and self.error > MAX_ERROR


class Measurement(BaseModel):
    trial: Trial
    timings: list[Timing] = []
    note: str = ""
    reason: str = ""  # why there are no timings
    wall_seconds: float = 0  # set by the suite, for its time budget


class Machine(BaseModel):
    cpu: str
    threads: int
    gpu: str | None = None
    system: str
    versions: dict[str, str]

    @property
    def hardware(self) -> str:
        return self.gpu or f"{self.cpu}, {self.threads} thread{'s' * (self.threads != 1)}"

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


def table_rows(timings: Sequence[Timing]) -> list[list[str]]:
    """One for each contender that ran."""
    timed = [timing for timing in timings if timing.seconds]
    return [
        [
            timing.label,
            duration(timing.median),
            f"{duration(min(timing.seconds))} – {duration(max(timing.seconds))}",
            str(len(timing.seconds)),
            speed(timing, timed),
            duration(timing.device_median) if timing.device_seconds else "",
            "" if timing.peak_bytes is None else _bytes(timing.peak_bytes),
            "" if timing.error is None else f"{timing.error:.1e}{' **wrong**' * timing.wrong}",
        ]
        for timing in timed
    ]


def speed(timing: Timing, timings: Sequence[Timing]) -> str:
    """Against the first contender that ran and was right. If that is ours, against the fastest that is not."""
    right = [each for each in timings if each.seconds and not each.wrong]
    others = [each for each in right if not each.name.startswith(OURS)]
    if timing.wrong or not others:
        return ""
    baseline = others[0] if others[0] is right[0] else min(others, key=lambda each: each.median)
    return "baseline" if timing is baseline else f"{baseline.median / timing.median:.2f}× as fast as {baseline.label}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:{'#.3g' if seconds < 999.5 else '.0f'}}".rstrip(".") + f" {unit}"


def _bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"
