import math
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.autograd import DeviceType

from mev_wan.diagnostics.bench import op, timing
from mev_wan.diagnostics.bench.contest import Contender, Contest, UnavailableError, Workload
from mev_wan.diagnostics.bench.results import Timing, Trial
from mev_wan.diagnostics.bench.timing import run_trial, run_watching_memory

TRIAL = Trial(case="op", warmups=2, repeats=3)


class Clock:
    """Stands in for `time`. It moves only when a contender says so."""

    def __init__(self):
        self.now, self.calls = 0.0, ""
        self.monotonic = self.perf_counter = lambda: self.now
        self.process_time = lambda: 2 * self.now  # two busy threads

    def contender(self, name, seconds, value=1.0, error=None, after=0):
        def run():
            if error and self.calls.count(name) >= after:
                raise error
            self.now, self.calls = self.now + seconds, self.calls + name
            return [torch.tensor([value])]

        return Contender(name, lambda: Workload(run))


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", clock := Clock())
    return clock


def test_contenders_warm_up_and_then_take_turns(clock, rig):
    contest = Contest([clock.contender("a", 2), clock.contender("b", 3, value=1.5)], reference="a")
    a, b = timing.measure(contest, TRIAL, rig).timings
    assert clock.calls == "aabb" + "ab" + "ba" + "ab"
    assert (a.seconds, b.seconds, a.error, b.error) == ([2] * 3, [3] * 3, None, 0.5)
    assert (a.device_seconds, b.device_seconds) == ([4] * 3, [6] * 3)


def test_a_gpus_device_time_adds_up_its_kernels_and_nothing_else(clock, rig, monkeypatch):
    def event(device, seconds, annotation=False):
        fields = {"device_type": device, "duration_ns": seconds * 1e9, "is_user_annotation": annotation}
        return Mock(**{f"{name}.return_value": value for name, value in fields.items()})

    events = [event(DeviceType.CUDA, 0.25), event(DeviceType.CUDA, 0.5), event(DeviceType.CPU, 1)]
    profiler = Mock(**{"kineto_results.events.return_value": [*events, event(DeviceType.CUDA, 1, annotation=True)]})
    monkeypatch.setattr(timing, "profile", lambda **_: nullcontext(profiler))
    monkeypatch.setattr(timing, "run_watching_memory", lambda workload, _: (workload.run(), 0))
    (result,) = timing.measure(Contest([clock.contender("a", 2)]), TRIAL, Mock(on_gpu=True)).timings
    assert (result.median, result.device_seconds) == (2, [0.75])


def test_quick_calls_are_timed_several_at_once(clock, rig):
    (quick,) = timing.measure(Contest([clock.contender("a", 2**-10)]), TRIAL, rig).timings
    assert quick.seconds == [2**-10] * 3 and len(clock.calls) > 30


def test_a_failure_is_recorded_and_stops_no_one_else(clock, rig):
    contenders = [
        clock.contender("a", 1, error=UnavailableError("not installed")),
        clock.contender("b", 1, error=torch.OutOfMemoryError("tried 9 GiB"), after=3),
        clock.contender("c", 1, error=RuntimeError("cannot build /home/me/cache/x.cpp\nand more")),
        clock.contender("d", 1),
    ]
    timings = timing.measure(Contest(contenders), TRIAL, rig).timings
    assert [each.reason for each in timings] == [
        "not installed",
        "out of memory",
        "RuntimeError: cannot build <path>",
        "",
    ]
    assert [len(each.seconds) for each in timings] == [0, 0, 0, 3]


def test_a_case_that_cannot_be_set_up_is_recorded(rig):
    assert "4n+1" in run_trial(op.contest, Trial(case="op", frames=18), rig).reason


@pytest.mark.parametrize(("deadline", "rounds"), [(1, [1, 0]), (7, [2, 2]), (math.inf, [3, 3])])
def test_the_deadline_shortens_a_contest(deadline, rounds, clock, rig):
    contest = Contest([clock.contender("a", 1), clock.contender("b", 1)])
    assert [len(each.seconds) for each in timing.measure(contest, TRIAL, rig, deadline).timings] == rounds


def test_nan_is_wrong_and_stays_so_in_the_file(clock, rig):
    contest = Contest([clock.contender("a", 1, value=math.nan)], reference=lambda: [torch.ones(1)])
    (result,) = timing.measure(contest, TRIAL, rig).timings
    assert Timing.model_validate_json(result.model_dump_json()).wrong


def test_peak_memory_is_what_a_job_holds_and_the_most_it_allocates(rig):
    layer, _unrelated = torch.nn.Linear(100, 100, bias=False), torch.zeros(10**6)

    def run():
        torch.empty(5000)
        return [torch.empty(2000), torch.empty(1000)]

    _, peak = run_watching_memory(Workload(run, (layer, {"a view": layer.weight[:1]})), rig)
    assert peak == 4 * (100 * 100 + 5000)
