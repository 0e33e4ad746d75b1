"""The project's speed targets, and how a run stands against each."""

import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

from benchmarks.cases.model import FLAT, LONG, SHORT
from benchmarks.cases.startup import HELP, LAYERS, TORCH
from benchmarks.suites import CPU_BINDING, CPU_DECODE, CPU_GROWTH, LONG_TAKE
from mev_wan.diagnostics.bench.contest import OURS, OURS_COMPILED, STOCK, STOCK_COMPILED
from mev_wan.diagnostics.bench.layer import BOUND
from mev_wan.diagnostics.bench.op import DENSE_MASK, FOLDED_SDPA
from mev_wan.diagnostics.bench.results import BenchResults, Measurement, Trial
from mev_wan.diagnostics.bench.video import STOCK_USUAL

Figure = Callable[[Measurement], float | None]

_SIZE = {"case", "frames", "height", "width", "events", "layers", "backward"}
_COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


class Target(NamedTuple):
    what: str
    suites: tuple[str, ...]
    size: Trial
    figure: Figure
    comparison: str
    bound: float
    unit: str = "×"
    gpu: str = ""  # a word in the name of the only card to which it applies

    def takes(self, suite: str, trial: Trial) -> bool:
        return suite in self.suites and trial.model_dump(include=_SIZE) == self.size.model_dump(include=_SIZE)


class Standing(NamedTuple):
    target: Target
    figure: float | None
    status: Literal["met", "missed", "not measured"]


def _ratio(numerator: str | Callable[[str], bool], denominator: str) -> Figure:
    def figure(measurement: Measurement) -> float | None:
        above, below = measurement.fastest(numerator), measurement.fastest(denominator)
        return above.median / below.median if above and below else None

    return figure


def _device_speed(measurement: Measurement) -> float | None:
    """The least device time of any baseline, over ours."""
    timed = [timing for timing in measurement.timings if timing.device_seconds and not timing.wrong]
    ours = [timing.device_median for timing in timed if timing.name == OURS]
    baselines = [timing.device_median for timing in timed if _is_baseline(timing.name)]
    return min(baselines) / ours[0] if ours and baselines else None


def _seconds(name: str) -> Figure:
    return lambda measurement: timing.median if (timing := measurement.fastest(name)) else None


def _gigabytes(name: str) -> Figure:
    return lambda measurement: t.peak_bytes / 1e9 if (t := measurement.fastest(name)) and t.peak_bytes else None


def _memory_growth(measurement: Measurement) -> float | None:
    long, short = (_gigabytes(name)(measurement) for name in (LONG, SHORT))
    return long / short if long and short else None


def _is_baseline(name: str) -> bool:
    return not name.startswith(OURS)


def _targets() -> list[Target]:
    gpu, cpu, both = ("gpu",), ("quick",), ("gpu", "quick")
    layer, step, lora, startup = (Trial(case=case) for case in ("layer", "guided_step", "lora_step", "startup"))
    cpu_step, cpu_forward = (Trial(case=case, frames=17, height=128, width=128) for case in ("guided_step", "forward"))
    growth, sides = _ratio("21 events", "5 events"), {"eager": OURS, "compiled": OURS_COMPILED}
    rows = []
    for passes, backward in (("forward", False), ("forward + backward", True)):
        what, op = f"Event attention, {passes}: speed against", Trial(case="op", backward=backward)
        rows += [
            Target(f"{what} the fastest baseline", gpu, op, _ratio(_is_baseline, OURS), "≥", 2),
            Target(f"{what} the fastest baseline, in device time", gpu, op, _device_speed, "≥", 2),
            Target(f"{what} the dense mask", gpu, op, _ratio(DENSE_MASK, OURS), "≥", 5),
        ]
    call, bound = Trial(case="layer_call"), "The layer: time against the same bound beforehand"
    cpu_call, cpu_op = call.but(frames=17, height=128, width=128), Trial(case="op", height=240, width=416)
    rows += [
        Target("CPU, 240×416×81: the op's speed against folded SDPA", cpu, cpu_op, _ratio(FOLDED_SDPA, OURS), "≥", 1),
        Target(bound, gpu, call, _ratio(OURS, BOUND), "≤", 1.15),
        Target(f"CPU, 128×128×17: t{bound[1:]}", cpu, cpu_call, _ratio(OURS, BOUND), "≤", 1.15),
        Target("The layer: time", gpu, call, _seconds(OURS), "<", 0.001, " s"),
        Target("The layer's cost from 5 events to 21", gpu, layer, growth, "≤", 1.3),
        Target("CPU, 480×832×81: the layer's cost from 5 events to 21", cpu, layer, growth, "≤", 1.3),
    ]
    for mode, ours in sides.items():
        what = f"Guided step with events, {mode}:"
        rows += [
            Target(f"{what} speed against eager stock", gpu, step, _ratio(STOCK, ours), "≥", 1.4),
            Target(f"{what} speed against compiled stock", gpu, step, _ratio(STOCK_COMPILED, ours), "≥", 1),
            Target(f"{what} time on an H100", gpu, step, _seconds(ours), "<", 1.04, " s", "H100"),
        ]
    for mode, ours in sides.items():
        what = f"LoRA step with events, {mode}:"
        rows += [
            Target(f"{what} speed against eager diffusers + peft", gpu, lora, _ratio(STOCK, ours), "≥", 1.5),
            Target(f"{what} peak memory", gpu, lora, _gigabytes(ours), "≤", 48, " GB"),
        ]
    what, speed = "CPU, 128×128×17: speed against stock of a", _ratio(STOCK, OURS)
    for where, suites, binding, longer in (
        ("", gpu, Trial(case="binding"), LONG_TAKE.but(case="growth")),
        ("CPU, 128×128: ", cpu, CPU_BINDING, CPU_GROWTH),
    ):
        rows += [
            Target(f"{where}No adapter: time against a flat prompt", suites, binding, _ratio(OURS, FLAT), "≤", 1.03),
            Target(f"{where}Ten times the frames: a step's time", suites, longer, _ratio(LONG, SHORT), "≤", 12),
            Target(f"{where}Ten times the frames: a step's memory", suites, longer, _memory_growth, "≤", 12),
        ]
    video, cards = Trial(case="generate"), ("H100", "H200")
    return [
        *rows,
        Target("Three passes: speed against stock's 50 steps", gpu, video, _ratio(STOCK_USUAL, OURS), "≥", 25),
        Target("Three passes: speed against stock's three", gpu, video, speed, "≥", 1.6),
        *(
            Target(f"Three passes: time on an {card}", gpu, video, _seconds(OURS), "<", 2.5, " s", card)
            for card in cards
        ),
        Target("Decoding: speed against stock's float32", gpu, Trial(case="decode"), speed, "≥", 2),
        Target("CPU, 96×128×9: decoding's speed against stock", cpu, CPU_DECODE, speed, "≥", 1.2),
        Target("481 frames: speed against dense stock", gpu, LONG_TAKE.but(frames=481), speed, "≥", 4),
        Target("961 frames: speed against dense stock", gpu, LONG_TAKE, speed, "≥", 7),
        Target("The fast preset: speed against stock", gpu, Trial(case="fast"), speed, "≥", 3),
        Target("The fast preset: a step on an H100", gpu, Trial(case="fast"), _seconds(OURS), "≤", 0.5, " s", "H100"),
        Target(f"{what} guided step with events", cpu, cpu_step, speed, "≥", 1),
        Target(f"{what} forward without events", cpu, cpu_forward, speed, "≥", 1.1),
        Target(f"`{LAYERS}`: time against `{TORCH}`", both, startup, _ratio(LAYERS, TORCH), "≤", 1.25),
        Target(f"`{HELP}`: time against `{TORCH}`", both, startup, _ratio(HELP, TORCH), "≤", 0.6),
    ]


TARGETS = _targets()


def is_target(suite: str, trial: Trial) -> bool:
    return any(target.takes(suite, trial) for target in TARGETS)


def judge(target: Target, results: BenchResults) -> Standing:
    """Only a trial of exactly the target's size counts: a shallower model, say, leaves it not measured."""
    matching = [each for each in results.measurements if target.takes(results.suite, each.trial)]
    figure = target.figure(matching[0]) if matching and target.gpu in (results.machine.gpu or "") else None
    if figure is None:
        return Standing(target, None, "not measured")
    return Standing(target, figure, "met" if _COMPARISONS[target.comparison](figure, target.bound) else "missed")
