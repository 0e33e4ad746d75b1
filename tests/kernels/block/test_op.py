"""The fusions' place in torch: compilation, checkpointing, autocast and what they keep."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mev_kernels import block
from tests.kernels.block.naive import DIFFERENTIABLE, random_arguments


def trainable(fusion, device, trained=DIFFERENTIABLE, dtype=torch.float32, tokens=3):
    arguments = random_arguments(fusion, device, dtype, (2, tokens, 12), 6)
    return arguments | {
        name: x.clone().requires_grad_(name in trained) for name, x in arguments.items() if name != "eps"
    }


def inputs(device, **options):
    residual, rope = (trainable(fusion, device, **options) for fusion in ("residual_norm", "rms_norm_rope"))
    return *(residual[name] for name in DIFFERENTIABLE), rope["weight"], rope["cos"], rope["sin"]


def chain(x, update, gate, weight, bias, gain, cos, sin, backend="auto"):
    x, normed = block.residual_norm(x, update, gate, weight, bias, 1e-6, backend)
    turned = block.rms_norm_rope(normed, gain, cos, sin, 1e-6, backend)
    return block.gated_residual(x, block.modulated_norm(turned, gain, gain, 1e-6, backend), None, backend)


def results(function, arguments):
    out = function(*arguments)
    return out, torch.autograd.grad(out.sum(), arguments[:6])  # a sum's gradient has strides of zero


@pytest.mark.parametrize("policy", [None, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_SAVE])
def test_checkpointing_changes_no_bit(device, backend, policy):
    function, arguments = partial(chain, backend=backend), inputs(device)
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    kept = partial(checkpoint, function, use_reentrant=False, **{} if policy is None else {"context_fn": contexts})
    torch.testing.assert_close(results(kept, arguments), results(function, arguments), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_no_bit(device, backend, dtype):
    function, arguments = partial(chain, backend=backend), inputs(device, dtype=dtype)
    actual = results(torch.autocast(device, torch.bfloat16)(function), arguments)
    assert actual[0].dtype == dtype
    torch.testing.assert_close(actual, results(function, arguments), rtol=0, atol=0)


def test_the_compiler_gets_one_graph_of_real_aten_ops_for_every_length(monkeypatch, device):
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(chain, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        arguments = inputs(device, tokens=tokens)
        expected = results(partial(chain, backend="torch"), arguments)
        torch.testing.assert_close(results(compiled, arguments), expected, rtol=1e-4, atol=1e-4)
    (graph,) = counter.graphs
    assert "complex" not in graph.code and "mev_kernels" not in graph.code


@pytest.mark.parametrize(
    ("fusion", "trained", "kept"),
    [
        ("modulated_norm", ["x"], ["x", "weight"]),
        ("gated_residual", ["x"], []),
        ("gated_residual", ["x", "update"], ["gate"]),
        ("gated_residual", ["gate"], ["update"]),
        ("residual_norm", ["x", "update"], ["y", "gate", "weight"]),
        ("rms_norm_rope", ["x"], ["x", "weight", "cos", "sin"]),
    ],
)
def test_the_kernels_keep_only_what_the_wanted_gradients_need(device, fusion, trained, kept):
    pytest.importorskip("triton")
    arguments, saved = trainable(fusion, device, trained), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        result = getattr(block, fusion)(**arguments, backend="triton")
    assert saved == [(arguments | {"y": result[0]})[name].data_ptr() for name in kept]


def test_the_kernels_refuse_second_derivatives(device):
    pytest.importorskip("triton")
    arguments = inputs(device)
    (dx,) = torch.autograd.grad(chain(*arguments, "triton").square().sum(), arguments[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()
