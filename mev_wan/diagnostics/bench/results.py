"""What to measure, and what was measured. These need no torch."""

import statistics

from pydantic import BaseModel, ConfigDict

FULL_DEPTH = 30  # Wan 1.3B's layers


class Trial(BaseModel):
    model_config = ConfigDict(frozen=True)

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


MAX_ERROR = 0.1  # far above bfloat16's rounding over 30 layers: past it, a contender computes something else


class Timing(BaseModel):
    """One contender in one trial. With no `seconds`, `reason` says why."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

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
