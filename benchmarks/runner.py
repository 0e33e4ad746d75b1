"""Running trials within a time budget, and saving after each."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from benchmarks.cases import CASES, trial_label
from benchmarks.results import BenchResults
from mev_wan.diagnostics.bench.results import Measurement, Trial
from mev_wan.diagnostics.bench.rig import Rig, Widths
from mev_wan.diagnostics.bench.timing import run_trial
from mev_wan.files.stored import write_stored
from mev_wan.progress import track

TINY = Widths(heads=2, head_dim=16, ffn=48, text=24, text_ffn=32, text_heads=1, vae=4)


def claim_folder(parent: Path, results: BenchResults) -> Path:
    """A new folder for this run, even if another began in the same second."""
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{results.started:%Y%m%d-%H%M%S}-{results.suite}"
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def run_trials(trials: Sequence[Trial], rig: Rig, results: BenchResults, path: Path, began: float) -> None:
    """Add to `results`, whose budget counts from `began` on `time.monotonic`'s clock."""
    deadline = began + 60 * results.minutes if results.minutes else math.inf
    progress = track(trials, "Benchmarks")
    for trial in progress:
        if time.monotonic() + trial.estimate * _slowness(results) > deadline:
            results.cut.append(trial)
        else:
            progress.set_postfix_str(trial_label(trial))
            results.measurements.append(_measure(trial, rig, deadline))
            if rig.on_gpu or "layers" in CASES[trial.case].sized_by:
                gc.collect()  # models hold reference cycles, and would outlive their trial
        write_stored(path, results)
    results.finished = True
    write_stored(path, results)


def _measure(trial: Trial, rig: Rig, deadline: float) -> Measurement:
    start = time.monotonic()
    measurement = run_trial(CASES[trial.case].contest, trial, rig, deadline)
    measurement.wall_seconds = time.monotonic() - start
    if trial.case == "startup":  # it runs in other processes, whose memory and processor time are not measured
        for timing in measurement.timings:
            timing.peak_bytes, timing.device_seconds = None, []
    return measurement


def _slowness(results: BenchResults) -> float:
    """How much longer than estimated trials take on this machine."""
    estimated = sum(measurement.trial.estimate for measurement in results.measurements)
    return max(1, sum(measurement.wall_seconds for measurement in results.measurements) / max(estimated, 10))
