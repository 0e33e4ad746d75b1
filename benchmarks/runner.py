"""Running trials within a time budget, and saving after each."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch

from benchmarks.registry import CASES, trial_label
from benchmarks.results import Measurement, Results
from benchmarks.rig import Rig
from benchmarks.targets import is_target
from benchmarks.timing import explain, measure
from benchmarks.trial import Trial
from mev_wan.files.stored import write_stored
from mev_wan.progress import track


def claim_folder(parent: Path, results: Results) -> Path:
    """A new folder for this run, even if another began in the same second."""
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{results.started:%Y%m%d-%H%M%S}-{results.suite}"
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def run_trials(trials: Sequence[Trial], rig: Rig, results: Results, path: Path, began: float) -> None:
    """Add to `results`, whose budget counts from `began` on `time.monotonic`'s clock."""
    deadline = began + 60 * results.minutes if results.minutes else math.inf
    progress = track(trials, "Benchmarks")
    for trial in progress:
        # A target is worth starting with any time left; the rest must be expected to fit.
        needed = 0 if is_target(results.suite, trial) else trial.estimate * _slowness(results)
        if time.monotonic() + needed > deadline:
            results.cut.append(trial)
        else:
            progress.set_postfix_str(trial_label(trial))
            results.measurements.append(run_trial(trial, rig, deadline))
        write_stored(path, results)
    results.finished = True
    write_stored(path, results)


def run_trial(trial: Trial, rig: Rig, deadline: float = math.inf) -> Measurement:
    start = time.monotonic()
    try:
        if trial.compiled:
            torch.compiler.reset()  # or a second size would get slower kernels, for dynamic shapes
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        measurement = measure(CASES[trial.case].load()(trial, rig), trial, rig, deadline)
    except Exception as error:  # even the inputs may not fit, and the next trial's may
        measurement = Measurement(trial=trial, reason=explain(error))
    if rig.on_gpu or "layers" in CASES[trial.case].sized_by:
        gc.collect()  # models are full of cycles, and would outlive their trial
    measurement.wall_seconds = time.monotonic() - start
    return measurement


def _slowness(results: Results) -> float:
    """How much longer than estimated trials take on this machine."""
    estimated = sum(measurement.trial.estimate for measurement in results.measurements)
    return max(1, sum(measurement.wall_seconds for measurement in results.measurements) / max(estimated, 10))
