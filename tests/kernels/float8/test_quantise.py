import pytest
import torch

from mev_kernels.float8 import quantise_rows

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no float8")
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("width", "gelu"), [(16, False), (48, True), (1536, False), (8960, True)])
def test_each_value_is_within_half_a_step_of_float8(backend, width, gelu, monkeypatch):
    if DEVICE == "cpu":  # the interpreter's cast to float8 drops the carry, and makes 16 of 31.5, so torch casts
        monkeypatch.setattr("mev_kernels.float8.kernel.FLOAT8", torch.float32)
    x = (torch.randn(width, 5) * torch.tensor([0, 1e-3, 1, 1, 1e3])).T.to(DEVICE, torch.bfloat16)
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh") if gelu else x.double()
    values, scales = quantise_rows(x, gelu, backend)
    torch.testing.assert_close(448 * scales.double(), expected.abs().amax(1, keepdim=True), rtol=1e-5, atol=1e-11)
    allowed = 1.001 * torch.maximum(expected.abs() / 16, scales * 2**-10)  # three bits of mantissa, or a subnormal
    assert ((values.to(torch.float8_e4m3fn).double() * scales - expected).abs() <= allowed).all()


def test_a_batch_of_matrices_and_an_unknown_back_end_are_refused():
    with pytest.raises(ValueError, match=r"matrix \[N,C\], not \[2, 3, 16\]"):
        quantise_rows(torch.ones(2, 3, 16))
    with pytest.raises(ValueError, match="must be one of"):
        quantise_rows(torch.ones(3, 16), backend="trtion")
