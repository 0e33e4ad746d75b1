from datetime import datetime

import pytest

from benchmarks.report import markdown
from mev_wan.diagnostics.bench.results import BenchResults, Machine, Measurement, Timing, Trial

CPU_SIZE = {"frames": 17, "height": 128, "width": 128}


def report(trial, timings, suite="gpu", gpu="NVIDIA H100"):
    if isinstance(timings, dict):
        timings = [Timing(name=name, seconds=[seconds]) for name, seconds in timings.items()]
    machine = Machine(cpu="A CPU", threads=2, gpu=gpu, system="Linux", versions={"torch": "2.11"})
    run = {"started": datetime(2026, 1, 1), "suite": suite, "dtype": "bfloat16", "minutes": 8, "finished": True}
    return markdown(BenchResults(machine=machine, measurements=[Measurement(trial=trial, timings=timings)], **run))


def verdicts(text):
    """The figure and the verdict of each target that has them."""
    rows = [line.strip("| ").split(" | ") for line in text.split("## Targets")[1].splitlines()]
    return [" ".join(row[2:]) for row in rows if row[-1] in ("met", "missed")]


def test_the_op_is_judged_against_each_baseline_at_its_best():
    timings = [
        Timing(name="ours", seconds=[1, 9, 0.5], device_seconds=[0.4], peak_bytes=2_500_000_000, error=0.002),
        Timing(name="ours, portable path", seconds=[1.1]),
        Timing(name="dense mask", setting="slow", seconds=[8]),
        Timing(name="dense mask", setting="fast", seconds=[4]),
        Timing(name="folded SDPA", seconds=[2.5], device_seconds=[0.6]),
        Timing(name="FlexAttention", seconds=[0.1], error=0.9),
        Timing(name="xformers", reason="not installed"),
    ]
    text = report(Trial(case="op"), timings)
    assert verdicts(text) == ["2.50× met", "1.50× missed", "4.00× missed"]
    assert "forward: speed against the dense mask | ≥ 5× | 4.00× | missed" in text
    assert "| ours | 1.00 s | 500 ms – 9.00 s | 3 | 2.50× as fast as folded SDPA | 400 ms | 2.50 GB | 2.0e-03 |" in text
    assert "| dense mask (slow) | 8.00 s | 8.00 s – 8.00 s | 1 | 0.31× as fast as folded SDPA |" in text
    assert "**wrong**" in text and "- xformers: not installed" in text
    assert "NVIDIA H100" in text.splitlines()[0] and "torch 2.11" in text


def test_a_wrong_result_of_ours_meets_no_target():
    timings = [Timing(name="ours", seconds=[1], error=1), Timing(name="dense mask", seconds=[9])]
    assert verdicts(report(Trial(case="op"), timings)) == []


def test_the_published_time_applies_only_to_an_h100():
    seconds = {"stock": 1.5, "ours": 1.2, "stock compiled": 1.1, "ours compiled": 1.0}
    ratios = ["1.25× missed", "0.92× missed", "1.50× met", "1.10× met"]
    assert verdicts(report(Trial(case="guided_step"), seconds, gpu="AMD Instinct MI210")) == ratios
    on_h100 = [*ratios[:2], "1.20 s missed", *ratios[2:], "1.00 s met"]
    assert verdicts(report(Trial(case="guided_step"), seconds)) == on_h100


def test_a_lora_step_is_judged_on_speed_and_memory():
    timings = [Timing(name="stock", seconds=[4]), Timing(name="ours", seconds=[2], peak_bytes=50 * 10**9)]
    assert verdicts(report(Trial(case="lora_step"), timings)) == ["2.00× met", "50.00 GB missed"]


@pytest.mark.parametrize(
    ("trial", "seconds", "expected"),
    [
        (Trial(case="layer"), {"2 events": 1, "5 events": 2, "21 events": 3}, ["1.50× missed"]),
        (Trial(case="guided_step", **CPU_SIZE), {"stock": 1, "ours": 1}, ["1.0000× met"]),
        (Trial(case="forward", **CPU_SIZE), {"stock": 1.099, "ours": 1}, ["1.0990× missed"]),
        (Trial(case="forward", layers=4, **CPU_SIZE), {"stock": 2, "ours": 1}, []),
        (Trial(case="op"), {"ours": 1, "dense mask": 9}, []),
        (
            Trial(case="startup"),
            {"import torch": 2, "import mev_wan.nn": 2.2, "mev-wan --help": 1.4},
            ["1.10× met", "0.70× missed"],
        ),
    ],
)
def test_cpu_targets_count_only_at_their_own_size(trial, seconds, expected):
    assert verdicts(report(trial, seconds, "quick", gpu=None)) == expected
