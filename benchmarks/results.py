"""The results file."""

import statistics
from collections.abc import Callable
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from benchmarks.trial import Trial

MAX_ERROR = 0.1  # far above bfloat16's rounding over 30 layers: past it, a contender computes something else


class Timing(BaseModel):
    """One contender in one trial. With no `seconds`, `reason` says why."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    setting: str = ""
    seconds: list[float] = []  # a call's, in each round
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
    def wrong(self) -> bool:
        return self.error is not None and self.error > MAX_ERROR


class Measurement(BaseModel):
    trial: Trial
    timings: list[Timing] = []
    note: str = ""
    reason: str = ""  # why there are no timings
    wall_seconds: float = 0

    def fastest(self, wanted: str | Callable[[str], bool]) -> Timing | None:
        """Among the contenders with this name, or with a name that passes this test, that ran and were right."""
        matches = wanted.__eq__ if isinstance(wanted, str) else wanted
        entries = [timing for timing in self.timings if matches(timing.name) and timing.seconds and not timing.wrong]
        return min(entries, key=lambda timing: timing.median, default=None)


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


class Results(BaseModel):
    format_version: Literal[1] = 1
    started: datetime
    suite: str
    dtype: str
    machine: Machine
    minutes: float  # the budget; 0 for none
    measurements: list[Measurement] = []
    cut: list[Trial] = []  # for lack of time
    finished: bool = False
