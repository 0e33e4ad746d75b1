"""A contest's timings as the rows of a table."""

from collections.abc import Sequence

from mev_wan.diagnostics.bench.contest import OURS
from mev_wan.diagnostics.bench.results import Timing

COLUMNS = ("contender", "wall time", "range", "rounds", "speed", "device time", "peak memory", "error")
LEGEND = (
    "Times are medians of interleaved rounds after warm-up, on random weights. Speed compares wall times, and above "
    "1× is faster. Device time is how long the GPU's kernels ran, or on a CPU the processor time of all threads. Peak "
    "memory is a contender's own weights, inputs and state, plus the most that one call allocates. The error is "
    "‖result − reference‖ / ‖reference‖, the worst over outputs and gradients."
)


def rows(timings: Sequence[Timing]) -> list[list[str]]:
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
