from datetime import datetime
from pathlib import Path

import pytest

import benchmarks
from benchmarks.report import markdown
from benchmarks.results import BenchResults
from mev_wan.diagnostics.bench.results import Machine, Measurement, Timing, Trial
from mev_wan.files.stored import read_stored
from tests.stored.test_v1 import V1


def test_a_report_has_the_hardware_every_row_and_what_was_not_measured():
    timings = [
        Timing(name="ours", seconds=[1, 9, 0.5], device_seconds=[0.4], peak_bytes=2_500_000_000, error=0.002),
        Timing(name="dense mask", setting="slow", seconds=[8]),
        Timing(name="folded SDPA", seconds=[2.5], device_seconds=[0.6]),
        Timing(name="FlexAttention", seconds=[0.1], error=0.9),
        Timing(name="xformers", reason="not installed"),
    ]
    machine = Machine(cpu="A CPU", threads=2, gpu="NVIDIA H100", system="Linux", versions={"torch": "2.11"})
    run = {"started": datetime(2026, 1, 1), "suite": "gpu", "dtype": "bfloat16", "minutes": 8, "finished": True}
    measurement = Measurement(trial=Trial(case="op"), timings=timings)
    text = markdown(BenchResults(machine=machine, measurements=[measurement], **run))
    assert "| ours | 1.00 s | 500 ms – 9.00 s | 3 | 2.50× as fast as folded SDPA | 400 ms | 2.50 GB | 2.0e-03 |" in text
    assert "| dense mask (slow) | 8.00 s | 8.00 s – 8.00 s | 1 | 0.31× as fast as folded SDPA |" in text
    assert "**wrong**" in text and "- xformers: not installed" in text
    assert "NVIDIA H100" in text.splitlines()[0] and "torch 2.11" in text


STORED = [V1 / "benchmark.json", *sorted(Path(benchmarks.__file__).with_name("results").glob("*.json"))]


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_stored_results_get_a_row_for_every_timing(path):
    results = read_stored(path, BenchResults)
    timed = sum(bool(timing.seconds) for each in results.measurements for timing in each.timings)
    assert markdown(results).count("s – ") == timed > 0
