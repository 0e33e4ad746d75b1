import pytest

from mev_wan.diagnostics.bench.results import COLUMNS, Timing, duration, table_rows


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (
            {"stock": 1.9, "ours": 1, "stock compiled": 0.95},
            ["baseline", "1.90× as fast as stock", "2.00× as fast as stock"],
        ),
        ({"ours": 1, "slow": 8, "quick": 2}, ["2.00× as fast as quick", "0.25× as fast as quick", "baseline"]),
        ({"ours": 1, "wrong": 0.1, "slow": 8}, ["8.00× as fast as slow", "", "baseline"]),
        ({"stock": None, "ours": 1, "ours compiled": 0.5}, ["", ""]),
    ],
)
def test_speed_names_a_baseline_that_is_right_and_not_ours(seconds, expected):
    timings = [
        Timing(name=name, seconds=[time] if time else [], error=float(name == "wrong"))
        for name, time in seconds.items()
    ]
    assert [row[COLUMNS.index("speed")] for row in table_rows(timings)] == expected


def test_durations_keep_three_figures():
    times = 4321.0, 123.4, 0.9999, 0.25, 0.0015, 0.0000421
    assert [duration(seconds) for seconds in times] == ["4321 s", "123 s", "1.00 s", "250 ms", "1.50 ms", "42.1 µs"]
