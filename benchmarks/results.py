"""The results file of a run of the suite. Reading one needs no torch."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from mev_wan.diagnostics.bench.results import Machine, Measurement, Trial


class BenchResults(BaseModel):
    format_version: Literal[1] = 1
    started: datetime
    suite: str
    dtype: str
    machine: Machine
    minutes: float  # the budget; 0 for none
    measurements: list[Measurement] = []
    cut: list[Trial] = []  # for lack of time
    finished: bool = False
