import pytest
import torch

from mev_kernels import window
from mev_kernels.check import check_backends, check_sparse, check_vae, check_window, working_sdpa_backends
from mev_kernels.event.portable import FoldedBackend


def test_every_backend_that_can_run_is_right(device):
    pytest.importorskip("triton")
    checks = check_backends(device)
    assert len(checks) == 9
    for check in checks:
        if check.backend == "xformers" and check.status == "unavailable":
            assert check.error is None and check.reason
        else:
            assert check.status == "ok" and check.error > 0, check


@pytest.mark.parametrize("run", [check_sparse, check_vae])
def test_the_other_ops_pass_in_the_dtypes_that_doctors_test_leaves_out(device, run):
    pytest.importorskip("triton")
    assert [check.status for check in run(device, [torch.float32, torch.float16])] == ["ok"] * 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda dk: dk * 1.001, "dk is off"), (lambda dk: dk * torch.nan, "dk is off"), (lambda dk: dk[99], "IndexError")],
)
def test_a_faulty_gradient_is_reported(monkeypatch, device, fault, reason):
    backward = FoldedBackend.backward

    def faulty(*arguments):
        dq, dk, *others = backward(*arguments)
        return [dq, fault(dk), *others]

    monkeypatch.setattr(FoldedBackend, "backward", faulty)
    monkeypatch.setattr("mev_kernels.first_use.kernel_obstacle", lambda _: "the interpreter is slow")
    (check,) = (check for check in check_backends(device, [torch.float32]) if check.backend == "sdpa")
    assert check.status == "wrong" and reason in check.reason


def test_the_cpu_has_two_of_torchs_attentions():
    assert working_sdpa_backends("cpu") == ["flash", "math"]


def test_the_window_passes_in_each_dtype_until_the_fused_attention_is_wrong(monkeypatch):
    def wrong_below_float64(q, k, v, sdpa=window.scaled_dot_product_attention):
        return sdpa(q, k, v, scale=None if q.dtype == torch.float64 else 1)

    assert [check.status for check in check_window("cpu")] == ["ok"] * 3
    monkeypatch.setattr(window, "scaled_dot_product_attention", wrong_below_float64)
    assert [(check.status, check.error > 0.1) for check in check_window("cpu")] == [("wrong", True)] * 3
