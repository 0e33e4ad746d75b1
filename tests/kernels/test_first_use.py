import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mev_kernels import BackendUnavailableError
from mev_kernels.first_use import use_triton

pytestmark = pytest.mark.usefixtures("first_use_checks")


def recording(kernel):
    def probe(randn, fused, width=4):
        probe.calls.append(fused)
        x = randn(width, width).requires_grad_()
        y = kernel(x @ x) if fused else x @ x
        return y, *torch.autograd.grad(y.sum(), x)

    probe.calls = []
    return probe


def test_a_right_kernel_is_checked_once_for_each_dtype_and_variant(device, caplog):
    probe, x = recording(lambda y: y), torch.ones(1, device=device)
    for tensor, width in [(x, 4), (x, 4), (x, 8), (x.half(), 4), (x, 8)]:
        assert use_triton("the op", "auto", tensor, probe, width)
    assert probe.calls == [True, False] * 3 and not caplog.records


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(lambda y: y * 1.01, "off by 1.0%"), (lambda y: y * torch.nan, "off by nan"), (lambda y: y[9], "IndexError")],
)
def test_a_faulty_kernel_gives_way_with_one_line_or_raises_if_named(kernel, cause, device, caplog):
    probe, x = recording(kernel), torch.ones(1, device=device)
    with pytest.raises(BackendUnavailableError, match=cause):
        use_triton("the op", "triton", x, probe)
    assert not caplog.records
    assert not any(use_triton("the op", "auto", x, probe) for _ in range(3))
    (line,) = caplog.text.splitlines()
    assert "portable path for the op" in line and cause in line and probe.calls.count(True) == 1


def test_an_obstacle_or_another_back_end_runs_no_check(device, caplog):
    probe, x = recording(None), torch.ones(1, device=device)
    assert not use_triton("the op", "sdpa", x, probe)
    assert not use_triton("the op", "auto", x.double(), probe)
    assert not use_triton("the op", "auto", x, probe, obstacle="too wide")
    with pytest.raises(BackendUnavailableError, match="too wide"):
        use_triton("the op", "triton", x, probe, obstacle="too wide")
    traced = torch.compile(lambda x: x + use_triton("the op", "auto", x, probe), fullgraph=True, backend="eager")
    assert not caplog.records and traced(x) == 1 and not probe.calls


def test_the_check_sees_none_of_the_callers_modes_and_draws_none_of_its_random_numbers(device):
    dtypes, state, x = [], torch.get_rng_state(), torch.ones(1, device=device)
    probe = recording(lambda y: dtypes.append(y.dtype) or y)
    with torch.inference_mode(), torch.autocast(device), FlopCounterMode(display=False) as counter:
        assert use_triton("the op", "auto", x, probe)
    assert dtypes == [torch.float32] and counter.get_total_flops() == 0 and torch.equal(torch.get_rng_state(), state)


def test_threads_share_one_check_and_a_probe_may_call_its_op(device):
    x = torch.ones(1, device=device)
    probe = recording(lambda y: time.sleep(0.05) or y * use_triton("the op", "triton", x, probe))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: use_triton("the op", "auto", x, probe), range(4)))
    assert probe.calls == [True, False]


def test_a_backward_pass_may_be_the_first_use(device):
    x, probe, used = torch.ones(1, device=device, requires_grad=True), recording(lambda y: y), []
    x.register_hook(lambda grad: used.append(use_triton("the op", "auto", grad, probe)))
    (2 * x).backward()
    assert used == [True] and torch.autograd.is_multithreading_enabled()


def test_running_out_of_memory_is_no_verdict(device):
    def kernel(y):
        if len(probe.calls) == 1:
            raise torch.OutOfMemoryError
        return y

    probe, x = recording(kernel), torch.ones(1, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        use_triton("the op", "auto", x, probe)
    assert use_triton("the op", "auto", x, probe)
