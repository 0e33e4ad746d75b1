"""Timing a contest: warm every contender up, then run them in turns, so that drift falls on all alike."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.contest import Contest, Job, Outputs, UnavailableError
from benchmarks.memory import run_watching_memory
from benchmarks.results import Measurement, Timing
from benchmarks.rig import Rig
from benchmarks.trial import Trial

SHORTEST_SAMPLE = 0.01  # seconds; quicker calls are timed several at once, or synchronising would dominate


def measure(contest: Contest, trial: Trial, rig: Rig, deadline: float = math.inf) -> Measurement:
    """Past `deadline`, on `time.monotonic`'s clock, no contender is set up and no further round begins."""
    expected = contest.reference() if callable(contest.reference) else None
    timings = [Timing(name=contender.name, setting=contender.setting) for contender in contest.contenders]
    entrants = []
    for contender, timing in zip(contest.contenders, timings, strict=True):
        with _recording_failure(timing):
            if contender.compiles and not trial.compiled:
                raise UnavailableError("left out, to save the time of compiling")
            if time.monotonic() > deadline:
                raise UnavailableError("the time budget ran out")
            job = contender.build()
            outputs, timing.peak_bytes = _warm_up(job, trial.warmups, rig, contest.in_process)
            if contest.reference == contender.name:
                expected = outputs
            elif expected is not None:
                timing.error = relative_error(outputs, expected)
            entrants.append(_Entrant(job, timing, rig))

    for turn in range(trial.repeats):
        if turn and time.monotonic() > deadline:
            break
        for entrant in reversed(entrants) if turn % 2 else entrants:
            entrant.take_turn()
    return Measurement(trial=trial, timings=timings, note=contest.note)


def relative_error(actual: Outputs, expected: Outputs) -> float:
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).nan_to_num(math.inf, math.inf).max().item()


def explain(error: Exception) -> str:
    """One line that can be shared: compilers' messages are long, and name the user's folders."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    line = next(iter(str(error).strip().splitlines()), "")
    line = line if isinstance(error, UnavailableError) else f"{type(error).__name__}: {line}"
    return re.sub(r"(?<![\w.])(?:[A-Z]:)?(?:[/\\][^\s/\\'\"]+){2,}", "<path>", line)[:200]


class _Entrant:
    def __init__(self, job: Job, timing: Timing, rig: Rig) -> None:
        self.job, self.timing, self.rig = job, timing, rig
        self.calls = 1

    def take_turn(self) -> None:
        if self.timing.reason:
            return
        with _recording_failure(self.timing), self.job.context():
            seconds = self._sample()
            if not self.timing.seconds and seconds < SHORTEST_SAMPLE:
                self.calls = math.ceil(SHORTEST_SAMPLE / seconds)
                seconds = self._sample()
            self.timing.seconds.append(seconds / self.job.steps)

    def _sample(self) -> float:
        self.rig.synchronize()
        start = time.perf_counter()
        for _ in range(self.calls):
            self.job.run()
        self.rig.synchronize()
        return (time.perf_counter() - start) / self.calls


def _warm_up(job: Job, runs: int, rig: Rig, watch_memory: bool) -> tuple[Outputs, int | None]:
    with job.context():
        for _ in range(runs - 1):
            job.run()
        return run_watching_memory(job, rig) if watch_memory else (job.run(), None)


@contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # compilers and drivers raise all sorts, and the other contenders must still run
        timing.seconds, timing.reason = [], explain(error)
