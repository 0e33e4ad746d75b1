"""Measuring a contest. Contenders warm up and then take turns, so that a machine's drift affects all alike."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from mev_kernels.check import worst_error
from mev_wan.diagnostics.bench.contest import Contest, Outputs, UnavailableError, Workload
from mev_wan.diagnostics.bench.results import Measurement, Timing, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.errors import InputError
from mev_wan.progress import track

SHORTEST_SAMPLE = 0.01  # seconds; quicker calls are timed several at once, or synchronising would dominate
LONGEST_PROFILE = 10.0  # seconds; a longer call launches too many kernels to record


def run_trial(
    make_contest: Callable[[Trial, Rig], Contest], trial: Trial, rig: Rig, deadline: float = math.inf
) -> Measurement:
    """Set a contest up on seeded inputs and measure it. A failure is recorded in the result, not raised."""
    try:
        if trial.compiled:
            torch.compiler.reset()  # or a second size would get slower kernels, for dynamic shapes
        torch.cuda.empty_cache()
        with torch.random.fork_rng([rig.device] if rig.on_gpu else []):
            torch.manual_seed(0)
            return measure(make_contest(trial, rig), trial, rig, deadline)
    except Exception as error:  # even the inputs may not fit, and the next trial's may
        return Measurement(trial=trial, reason=explain(error))


def measure(contest: Contest, trial: Trial, rig: Rig, deadline: float = math.inf) -> Measurement:
    """Past `deadline`, on `time.monotonic`'s clock, no contender is set up and no further round begins."""
    expected = contest.reference() if callable(contest.reference) else None
    timings = [Timing(name=contender.name, setting=contender.setting) for contender in contest.contenders]
    entrants = []
    for contender, timing in track(list(zip(contest.contenders, timings, strict=True)), "Warming up", leave=False):
        with _recording_failure(timing):
            if contender.compiles and not trial.compiled:
                raise UnavailableError("left out, to save the time of compiling")
            if time.monotonic() > deadline:
                raise UnavailableError("the time budget ran out")
            workload = contender.build()
            with workload.context():
                for _ in range(trial.warmups - 1):
                    workload.run()
                outputs, timing.peak_bytes = run_watching_memory(workload, rig)
            if contest.reference == contender.name:
                expected = outputs
            elif contender.reference:
                timing.error = worst_error(outputs, contender.reference())
            elif expected is not None:
                timing.error = worst_error(outputs, expected)
            entrants.append(_Entrant(workload, timing, rig))

    for turn in track(range(trial.repeats), "Timing", leave=False):
        if turn and time.monotonic() > deadline:
            break
        for entrant in reversed(entrants) if turn % 2 else entrants:
            entrant.take_turn()
    if rig.on_gpu:  # last, because the profiler slows the host
        for entrant in entrants:
            entrant.time_kernels()
    return Measurement(trial=trial, timings=timings, note=contest.note)


def explain(error: Exception) -> str:
    """The error as one line with no paths, since results are shared and compilers name the user's folders."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    line = next(iter(str(error).strip().splitlines()), "")
    line = line if isinstance(error, UnavailableError | InputError) else f"{type(error).__name__}: {line}"
    return re.sub(r"(?<![\w.])(?:[A-Z]:)?(?:[/\\][^\s/\\'\"]+){2,}", "<path>", line)[:200]


class _Entrant:
    def __init__(self, workload: Workload, timing: Timing, rig: Rig) -> None:
        self.workload, self.timing, self.rig = workload, timing, rig
        self.calls = 1  # in each sample

    def take_turn(self) -> None:
        if self.timing.reason:
            return
        with _recording_failure(self.timing), self.workload.context():
            wall, processor = self._sample()
            if not self.timing.seconds and wall < SHORTEST_SAMPLE:
                self.calls = math.ceil(SHORTEST_SAMPLE / wall)
                wall, processor = self._sample()
            self.timing.seconds.append(wall / self.workload.steps)
            for stage, seconds in self.workload.stages.items():
                self.timing.stages.setdefault(stage, []).append(seconds)
            if not self.rig.on_gpu:
                self.timing.device_seconds.append(processor / self.workload.steps)

    def time_kernels(self) -> None:
        """Add up the GPU's kernels and copies, which leaves out the time that it spent waiting for the host."""
        if not self.timing.seconds or self.timing.median * self.workload.steps > LONGEST_PROFILE:
            return
        # Where the driver allows no profiling, the wall time still stands.
        with suppress(AssertionError, RuntimeError), self.workload.context():
            with _quiet_profile(use_cpu=False, use_device="cuda", use_kineto=True) as profiler:
                self._sample()
            on_gpu = [event for event in profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA]
            if work := [event.duration_ns() for event in on_gpu if not event.is_user_annotation()]:
                self.timing.device_seconds.append(sum(work) / 1e9 / self.calls / self.workload.steps)

    def _sample(self) -> tuple[float, float]:
        """One call's wall time and processor time."""
        self.rig.synchronize()
        wall, processor = time.perf_counter(), time.process_time()
        for _ in range(self.calls):
            self.workload.run()
        self.rig.synchronize()
        return (time.perf_counter() - wall) / self.calls, (time.process_time() - processor) / self.calls


@contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # compilers and drivers raise all sorts, and the other contenders must still run
        timing.seconds, timing.device_seconds, timing.reason = [], [], explain(error)


def run_watching_memory(workload: Workload, rig: Rig) -> tuple[Outputs, int]:
    """One run's outputs, and its peak in bytes: all that the workload holds, plus the most that the run allocates."""
    storages = [x.untyped_storage() for x in _tensors(workload.holds) if x.device.type == rig.device.type]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if rig.on_gpu:
        torch.cuda.reset_peak_memory_stats(rig.device)
        before = torch.cuda.memory_allocated(rig.device)
        outputs = workload.run()
        return outputs, held + torch.cuda.max_memory_allocated(rig.device) - before
    with _quiet_profile(profile_memory=True) as profiler:  # the CPU's allocator keeps no statistics of its own
        outputs = workload.run()
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return outputs, held + max(accumulate((event.nbytes() for event in changes), initial=0))


@contextmanager
def _quiet_profile(**options: Any) -> Iterator[Any]:
    """Without the variable, the profiler prints a line at every start and stop."""
    with patch.dict(os.environ, KINETO_LOG_LEVEL="6"), profile(**options) as profiler:
        yield profiler


def _tensors(holder: object) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, nn.Module | torch.optim.Optimizer):
        yield from _tensors(vars(holder))
    elif isinstance(holder, dict | list | tuple):
        for part in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(part)
