"""Both back ends against the float64 reference, on the outputs and every gradient."""

import itertools

import pytest
import torch

from mev_kernels import block
from mev_kernels.block.check import check_fusions
from mev_kernels.check import TOLERANCE, compare
from tests.kernels.block import naive
from tests.kernels.block.naive import DIFFERENTIABLE, FUSIONS, random_arguments, relative_errors

each_fusion = pytest.mark.parametrize("fusion", FUSIONS)
SMALL = (2, 3, 12), 6


def assert_matches(fusion, arguments, backend, trained=DIFFERENTIABLE):
    for name, error in relative_errors(fusion, arguments, backend, trained).items():
        x, own = arguments["x"], arguments.get(name.removeprefix("d"), arguments["x"])
        assert error <= max(TOLERANCE[x.dtype], TOLERANCE[own.dtype]), name


@each_fusion
@pytest.mark.parametrize(
    ("shape", "head_dim"),
    [((1, 1, 18), 18), ((2, 11, 30), 6), ((1, 3, 1536), 128), ((2, 1, 3072), 128), ((1, 2, 5120), 128)],
    ids=str,
)
def test_ragged_shapes(device, backend, fusion, shape, head_dim):
    assert_matches(fusion, random_arguments(fusion, device, torch.float32, shape, head_dim), backend)


@each_fusion
def test_an_odd_width_with_no_gate_and_no_rotation(device, backend, fusion):
    arguments = random_arguments(fusion, device, torch.float32, (2, 3, 77), 2)
    assert_matches(fusion, arguments | dict.fromkeys({"gate", "cos", "sin"} & set(arguments)), backend)


@pytest.mark.parametrize("kinds", ["shared shared shared", "token token token", "token shared sample"])
def test_each_shape_of_modulation(device, backend, kinds):
    shapes = {"shared": [12], "sample": [2, 1, 12], "token": [2, 3, 12]}
    pairs = zip(("gate", "weight", "bias"), kinds.split(), strict=True)
    chosen = {name: torch.randn(*shapes[kind][:-1], 3, 12, device=device)[..., 1, :] for name, kind in pairs}
    assert_matches("residual_norm", random_arguments("residual_norm", device, torch.float32, *SMALL) | chosen, backend)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("fusion", ["gated_residual", "residual_norm"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_operands_of_another_dtype(device, backend, fusion, dtypes, gated):
    arguments = random_arguments(fusion, device, dtypes[0], *SMALL)
    arguments |= {name: arguments[name].to(dtypes[1]) for name in DIFFERENTIABLE[1:] if name in arguments}
    assert_matches(fusion, arguments if gated else arguments | {"gate": None}, backend)


@pytest.mark.parametrize("fusion", ["residual_norm", "rms_norm_rope"])
@pytest.mark.parametrize("layout", ["reversed_axes", "ragged_rows", "unaligned"])
def test_layouts_that_the_kernels_cannot_read_in_place(device, backend, fusion, layout):
    def relaid(x):
        if layout == "reversed_axes":
            axes = list(range(x.ndim))[::-1]
            return x.permute(axes).contiguous().permute(axes)
        if layout == "ragged_rows":
            return torch.cat([x, x[..., :1]], -1)[..., :-1]
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    arguments = random_arguments(fusion, device, torch.float32, *SMALL)
    assert_matches(fusion, {name: x if name == "eps" else relaid(x) for name, x in arguments.items()}, backend)


@each_fusion
def test_each_gradient_alone_and_each_left_out(device, backend, fusion):
    arguments = random_arguments(fusion, device, torch.float32, (1, 2, 12), 6)
    names = [name for name in DIFFERENTIABLE if name in arguments]
    for trained in {*itertools.combinations(names, 1), *itertools.combinations(names, len(names) - 1)}:
        assert_matches(fusion, arguments, backend, trained)


@pytest.mark.parametrize(("used", "trained"), [(0, DIFFERENTIABLE[:3]), (1, DIFFERENTIABLE)])
def test_a_loss_on_one_of_two_outputs(device, backend, used, trained):
    arguments = random_arguments("residual_norm", device, torch.float32, *SMALL)
    errors = compare(
        lambda **leaves: block.residual_norm(**arguments | leaves, backend=backend)[used],
        lambda **leaves: naive.residual_norm(**arguments | leaves)[used],
        **{name: arguments[name] for name in trained},
    )
    assert max(errors.values()) <= TOLERANCE[torch.float32], errors


def test_a_large_mean_does_not_cancel_the_variance(device, backend):
    arguments = random_arguments("modulated_norm", device, torch.float32, (1, 2, 48), 2)
    errors = relative_errors("modulated_norm", arguments | {"x": arguments["x"] + 3000}, backend)
    assert errors["out"] < 1e-3  # the mean of the squares less the squared mean would be off by a tenth


@pytest.mark.parametrize("fusion", ["modulated_norm", "rms_norm_rope"])
def test_rows_of_zeros(device, backend, fusion):
    arguments = random_arguments(fusion, device, torch.float32, *SMALL)
    arguments["x"][:, 1] = 0
    assert_matches(fusion, arguments, backend)


@each_fusion
def test_a_shard_with_no_tokens(device, backend, fusion):
    assert_matches(fusion, random_arguments(fusion, device, torch.float32, (2, 0, 12), 6), backend)


@each_fusion
def test_inference_gives_the_same_result_and_spares_its_arguments(device, backend, fusion):
    arguments, pristine = (random_arguments(fusion, device, torch.float32, *SMALL) for _ in range(2))
    with torch.inference_mode():
        result = getattr(block, fusion)(**arguments, backend=backend)
    torch.testing.assert_close(result, getattr(naive, fusion)(**pristine))
    torch.testing.assert_close(arguments, pristine, rtol=0, atol=0)


def test_the_check_passes_every_backend_in_every_dtype(device):
    pytest.importorskip("triton")
    checks = check_fusions(device)
    assert len(checks) == 6
    assert all(check.status == "ok" and check.error > 0 for check in checks), checks


def test_the_check_names_a_faulty_gradient(monkeypatch, device):
    pytest.importorskip("triton")
    from mev_kernels.block.op import _RmsNormRope

    def faulty(ctx, dout, right=_RmsNormRope.backward):
        dx, dweight, *others = right(ctx, dout)
        return dx, dweight * 1.001, *others

    monkeypatch.setattr(_RmsNormRope, "backward", staticmethod(faulty))
    fused, portable = check_fusions(device, [torch.float32])
    assert (fused.status, portable.status) == ("wrong", "ok")
    assert "rms_norm_rope's dweight" in fused.reason
