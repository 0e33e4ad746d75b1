"""The fusions against diffusers' Wan: the same block, no more rounding error, and less traffic."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

from mev_kernels import block
from mev_kernels.block.check import DIFFERENTIABLE, FUSIONS, random_arguments
from mev_kernels.check import compare

traffic = pytest.importorskip("benchmarks.studies.count_traffic", reason="it needs triton")


def fused_block(stock, x, text, temb, rotary, backend):
    def attend(attn, x, context, rotary):
        q = block.rms_norm_rope(attn.to_q(x), attn.norm_q.weight, *rotary, 1e-6, backend)
        k = block.rms_norm_rope(attn.to_k(context), attn.norm_k.weight, *rotary, 1e-6, backend)
        heads = (t.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for t in (q, k, attn.to_v(context)))
        return attn.to_out[0](F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    modulation = stock.scale_shift_table + (temb if temb.ndim == 4 else temb[:, None])
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation.unbind(2)
    normed = block.modulated_norm(x, 1 + scale, shift, 1e-6, backend)
    update = attend(stock.attn1, normed, normed, rotary)
    x, normed = block.residual_norm(x, update, gate, stock.norm2.weight, stock.norm2.bias, 1e-6, backend)
    update = attend(stock.attn2, normed, text, (None, None))
    x, normed = block.residual_norm(x, update, None, 1 + ffn_scale, ffn_shift, 1e-6, backend)
    return block.gated_residual(x, stock.ffn(normed), ffn_gate, backend)


@pytest.mark.parametrize("rows", [(2,), (2, 8)], ids=["Wan2.1", "per-token time"])
def test_a_block_made_of_the_fusions_is_stocks(device, backend, rows):
    stock = WanTransformerBlock(24, 16, 2, cross_attn_norm=True).to(device)
    for parameter in stock.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # the norms' weights start at exactly 1
    rotary = WanRotaryPosEmbed(12, (1, 2, 2), 8).to(device)(torch.empty(1, 1, 2, 4, 4))
    inputs = [torch.randn(shape, device=device).requires_grad_() for shape in [(2, 8, 24), (2, 3, 24), (*rows, 6, 24)]]
    grad = torch.randn_like(inputs[0])

    def results(out):
        return out, torch.autograd.grad(out, [*inputs, *stock.parameters()], grad)

    actual, expected = results(fused_block(stock, *inputs, rotary, backend)), results(stock(*inputs, rotary))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def errors_against_stock(function, fusion, device, dtype):
    arguments = random_arguments(fusion, device, dtype, (1, 8, 1536), 128)
    leaves = {name: x for name, x in arguments.items() if name in DIFFERENTIABLE}

    def stock_in_float32(**leaves):
        return getattr(traffic.Stock, fusion)(**arguments | {name: x.float() for name, x in leaves.items()})

    return compare(partial(function, **arguments), stock_in_float32, **leaves)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_bfloat16_is_no_worse_than_stocks(device, backend, fusion):
    ours = errors_against_stock(partial(getattr(block, fusion), backend=backend), fusion, device, torch.bfloat16)
    stocks = errors_against_stock(getattr(traffic.Stock, fusion), fusion, device, torch.bfloat16)
    assert stocks["out"] < 2**-8  # the two compute the same thing
    for name in ours:
        assert ours[name] <= 1.02 * stocks[name] + 1e-6, name  # equal roundings differ in their ties and their order


@pytest.mark.parametrize(
    ("fusion", "forward", "backward"),
    [("modulated_norm", 2, 3), ("gated_residual", 3, 2), ("residual_norm", 4, 5), ("rms_norm_rope", 2.33, 3.33)],
)
def test_a_lora_step_takes_one_launch_each_way_and_touches_each_tensor_once(fusion, forward, backward):
    passes = traffic.count_passes(fusion, "triton", ("x", "update"))
    assert [count.launches for count in passes] == [1, 1]
    assert [count.bytes / (32760 * 1536 * 2) for count in passes] == pytest.approx([forward, backward], abs=0.01)
