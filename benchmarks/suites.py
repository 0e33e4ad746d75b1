"""Which trials each size of run takes, in order of importance: the time budget cuts from the end."""

from collections.abc import Sequence
from itertools import product

from benchmarks.cases import CASES, FUSIONS
from mev_wan.diagnostics.bench.results import Trial

FRAMES = (17, 81, 161, 241)
EVENTS = (2, 5, 21)
PASSES = (False, True)  # without and with the backward pass
OTHER_FRAMES = [frames for frames in FRAMES if frames != 81]
OTHER_SIZES = [size for size in product(FRAMES, EVENTS) if size != (81, 5)]
# Layers are all alike, and at full depth one dense step of a minute's take would use up the budget.
LONG_TAKE = Trial(case="long_step", frames=961, events=21, layers=3)
CPU_DECODE = Trial(case="decode", frames=9, height=96, width=128)
FORWARD_TFLOP = {17: 33, 81: 293, 161: 940, 241: 1946}  # Wan 1.3B at 480×832


def gpu() -> list[Trial]:
    """Estimates are for an H100 or H200: a whole model averages 400 TFLOP/s or more, and compiling adds seconds."""

    def whole_model(case: str, frames: int = 81, events: int = 5, compiling: int = 0, repeats: int = 3) -> Trial:
        forwards = {"forward": 1, "guided_step": 2, "lora_step": 4}[case]
        call = forwards * FORWARD_TFLOP[frames] / 400
        warmups = 2 if compiling or case == "lora_step" else 1
        estimate = 2 + compiling + call * (4 if compiling else 2) * (warmups + repeats)
        size = Trial(case=case, frames=frames, events=events, compiled=bool(compiling))
        return size.but(warmups=warmups, repeats=repeats, estimate=round(estimate))

    op, layer, attention = Trial(case="op"), Trial(case="layer"), Trial(case="self_attention", repeats=5)
    long_take = LONG_TAKE.but(warmups=1, repeats=2)
    main_cases = [
        *(op.but(backward=backward, compiled=True, repeats=20, estimate=18) for backward in PASSES),
        layer.but(repeats=20),
        layer.but(case="layer_call", repeats=20),
        Trial(case="decode", warmups=1, repeats=2, estimate=15),
        Trial(case="startup", warmups=1, repeats=3, estimate=16),
        whole_model("guided_step", compiling=15),
        whole_model("lora_step", compiling=40),
        Trial(case="binding", warmups=1, repeats=3, estimate=10),
        Trial(case="fast", warmups=1, repeats=1, estimate=50),
        Trial(case="generate", warmups=1, repeats=1, estimate=160),
        *(long_take.but(frames=frames, estimate=estimate) for frames, estimate in ((481, 14), (961, 35))),
        long_take.but(case="growth", estimate=6),
    ]
    other_cases = [
        *(Trial(case="window", frames=481, backward=b, compiled=True, repeats=3, estimate=14) for b in PASSES),
        layer.but(backward=True),
        *(attention.but(backward=backward, estimate=3) for backward in PASSES),
        Trial(case="encode", warmups=1, repeats=2, estimate=12),
        whole_model("forward"),
        *(Trial(case=name, backward=b, compiled=True, estimate=2) for name in FUSIONS for b in PASSES),
    ]
    other_sizes = [
        *(op.but(frames=f, events=e, backward=b, repeats=5) for b in PASSES for f, e in OTHER_SIZES),
        *(layer.but(frames=frames) for frames in OTHER_FRAMES),
        *(whole_model(case, 17) for case in ("guided_step", "lora_step")),
    ]
    if_time_is_left = [
        *(whole_model("guided_step", frames, 21, repeats=2) for frames in (81, 161)),
        *(attention.but(frames=frames, estimate=1 + frames // 50) for frames in OTHER_FRAMES),
        whole_model("guided_step", events=2),
        whole_model("guided_step", 241, 21, repeats=2),
        *(op.but(frames=241, events=21, backward=backward, compiled=True, estimate=25) for backward in PASSES),
        *(whole_model("lora_step", frames, 21, repeats=2) for frames in (161, 241)),
    ]
    return [*main_cases, *other_cases, *other_sizes, *if_time_is_left]


def quick() -> list[Trial]:
    """Estimates are for two cores that reach 200 GFLOP/s together."""
    short = Trial(case="forward", frames=17, height=128, width=128, warmups=1, repeats=3)
    medium = Trial(case="op", height=240, width=416, warmups=1, repeats=3, estimate=3)
    main_cases = [
        short.but(case="guided_step", estimate=85),
        short.but(case="forward", estimate=40),
        Trial(case="layer", warmups=1, repeats=3, estimate=28),
        CPU_DECODE.but(warmups=1, repeats=3, estimate=45),
        short.but(case="layer_call", repeats=15, estimate=4),
        medium.but(compiled=True, warmups=2, estimate=25),
        Trial(case="startup", warmups=1, repeats=5, estimate=12),
        Trial(case="binding", height=128, width=128, layers=2, warmups=1, repeats=7, estimate=45),
        LONG_TAKE.but(case="growth", height=128, width=128, layers=1, warmups=1, repeats=3, estimate=70),
    ]
    others = [
        medium.but(backward=True, estimate=8),
        *(short.but(case="layer", backward=backward) for backward in PASSES),
        *(medium.but(case="self_attention", frames=17, backward=backward) for backward in PASSES),
        *(medium.but(case=name, compiled=True, warmups=2) for name in FUSIONS),
        CPU_DECODE.but(case="encode", warmups=1, repeats=3, estimate=25),
        short.but(case="window", frames=481, estimate=15),
        LONG_TAKE.but(frames=481, height=128, width=128, layers=1, warmups=1, repeats=2, estimate=45),
        short.but(case="fast", frames=81, height=64, width=64, layers=1, repeats=1, estimate=20),
        short.but(case="lora_step", layers=2, warmups=2, estimate=10),
        short.but(case="generate", height=64, width=64, layers=2, repeats=1, estimate=90),
        *(medium.but(frames=frames, events=events) for frames, events in ((17, 2), (161, 5), (241, 5))),
        medium.but(events=21, estimate=10),
        short.but(case="guided_step", layers=2, compiled=True, warmups=2, estimate=40),
    ]
    return [*main_cases, *others]


def smoke() -> list[Trial]:
    """Every case once, to show that it runs. The models are tiny, and the times mean nothing."""
    tiny = Trial(case="op", frames=17, height=32, width=32, layers=1, warmups=1, repeats=1)
    with_backward = ("op", "layer", "layer_call", *FUSIONS, "self_attention", "window")
    return [*(tiny.but(case=name) for name in CASES), *(tiny.but(case=name, backward=True) for name in with_backward)]


SUITES = {"gpu": gpu, "quick": quick, "smoke": smoke}


def select(suite: str, only: Sequence[str] | None = None, layers: int | None = None) -> list[Trial]:
    """A suite's trials of the named cases, with models of at most `layers` layers."""
    return [
        trial.but(layers=min(layers, trial.layers)) if layers and "layers" in CASES[trial.case].sized_by else trial
        for trial in SUITES[suite]()
        if not only or trial.case in only
    ]
