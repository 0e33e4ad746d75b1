import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_kernels import BackendUnavailableError
from mev_kernels.check import TOLERANCE, check_vae
from mev_kernels.vae import Unsummed, between_convolutions
from tests.kernels.vae.naive import relative_error


@pytest.fixture(scope="module", params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    size=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 4, 6]), st.integers(1, 3), st.integers(1, 4)),
    width=st.sampled_from([3, 20, 96, 384]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    switches=st.tuples(*[st.booleans()] * 5),
)
def test_any_shape_and_any_switches_give_the_reference(backend, device, size, width, dtype, switches):
    (batch, frames, *picture), (products, bias, skip, norm, winograd) = size, switches

    def draw(count):
        return torch.randn(batch, count, *picture, width, dtype=dtype, device=device)

    parts = [draw((frames + 1) // 2) for _ in range(min(frames + 2, 4))] if products else [draw(frames)]
    row = draw(1)[0, 0, 0, 0]
    x = Unsummed(parts, row if bias else None, draw(frames).mT.contiguous().mT if skip else None)
    assert relative_error(x, draw(2), row.flip(0) if norm else None, winograd, backend) < TOLERANCE[dtype]


def test_chunks_through_winograd_s_sums_are_one_causal_convolution(backend, device):
    video, weight = torch.randn(2, 7, 2, 3, 5, device=device), torch.randn(3, 5, 5, device=device)
    history, (a, b, c), results = torch.zeros_like(video[:, :2]), weight, []
    for chunk in video.split([1, 2, 4], 1):
        inputs = between_convolutions(Unsummed([chunk]), history, winograd=True, backend=backend)
        y = Unsummed([x @ tap for x, tap in zip(inputs, [a, (a + b + c) / 2, (a - b + c) / 2, c], strict=False)])
        between_convolutions(y, backend=backend)
        results += y.parts
    padded = F.pad(video, (0, 0, 0, 0, 0, 0, 2, 0))
    assert torch.allclose(torch.cat(results, 1), sum(padded[:, n : n + 7] @ weight[n] for n in range(3)), atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float16_s_range_never_fails_in_silence(backend, device):
    x = torch.tensor([0, 6e4, torch.inf], dtype=torch.float16, device=device)[:, None].repeat(1, 1, 1, 1, 4)
    history, gain = x.new_zeros(1, 2, 1, 3, 4), x.new_full([4], 2)
    zero, large, overflowed = between_convolutions(Unsummed([x]), history, gain, backend=backend)[0][0, 2, 0]
    assert not zero.any() and overflowed.isnan().all()
    assert large.tolist() == pytest.approx([0.731] * 4, abs=1e-3)  # silu(1), though the length is out of range


def test_what_would_be_read_out_of_bounds_is_refused():
    x = torch.zeros(1, 3, 1, 1, 2048)
    with pytest.raises(ValueError, match="not 3"):
        between_convolutions(Unsummed([x]), x[:, :2], winograd=True)
    with pytest.raises(ValueError, match="history"):
        between_convolutions(Unsummed([x]), x[:, :1])
    with pytest.raises(BackendUnavailableError, match="channels"):
        between_convolutions(Unsummed([x]), x[:, :2], backend="triton")


@pytest.mark.usefixtures("first_use_checks")
@pytest.mark.parametrize("wrong", [False, True])
def test_a_wrong_kernel_gives_way_to_the_portable_path_and_doctor_names_it(wrong, device, monkeypatch, caplog):
    from mev_kernels.vae import kernel

    fused, widths = kernel.fused, []

    def recorded(x, history, *rest):
        widths.append(x.shape[3])
        return fused(x, history.clone() if wrong else history, *rest)

    monkeypatch.setattr(kernel, "fused", recorded)
    x, history = torch.randn(2, 1, 2, 1, 1, 8, device=device)
    assert relative_error(Unsummed([x]), history, None, True, "auto") < 1e-6
    assert widths == [7, 7] + [1] * (not wrong) and ("portable path for the VAE" in caplog.text) == wrong
    monkeypatch.setattr("mev_kernels.first_use._compare", lambda *_: None)
    assert [check.status for check in check_vae(device, [torch.float16])] == ["wrong" if wrong else "ok", "ok"]
