"""The fusions against diffusers' Wan: the same block, and no more rounding error."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

from mev_kernels import block
from mev_kernels.check import compare
from tests.kernels.block.naive import DIFFERENTIABLE, FUSIONS, random_arguments


class Stock:
    """The ops that diffusers' WanTransformerBlock and WanAttnProcessor run, under the fusions' names."""

    @staticmethod
    def modulated_norm(x, weight, bias, eps):
        return (F.layer_norm(x.float(), x.shape[-1:], eps=eps) * weight + bias).type_as(x)

    @staticmethod
    def gated_residual(x, update, gate):
        return (x.float() + update * gate).type_as(x)

    @staticmethod
    def residual_norm(x, update, gate, weight, bias, eps):
        y = Stock.gated_residual(x, update, gate)
        return y, Stock.modulated_norm(y, weight, bias, eps)

    @staticmethod
    def rms_norm_rope(x, weight, cos, sin, eps):
        heads = F.rms_norm(x, x.shape[-1:], weight, eps).unflatten(2, (-1, cos.shape[-1]))
        even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin, turned = cos[..., 0::2], sin[..., 1::2], torch.empty_like(heads)
        turned[..., 0::2] = even * cos - odd * sin
        turned[..., 1::2] = even * sin + odd * cos
        return turned.flatten(2)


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
        return getattr(Stock, fusion)(**arguments | {name: x.float() for name, x in leaves.items()})

    return compare(partial(function, **arguments), stock_in_float32, **leaves)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_bfloat16_is_no_worse_than_stocks(device, backend, fusion):
    ours = errors_against_stock(partial(getattr(block, fusion), backend=backend), fusion, device, torch.bfloat16)
    stocks = errors_against_stock(getattr(Stock, fusion), fusion, device, torch.bfloat16)
    assert stocks["out"] < 2**-8  # the two compute the same thing
    for name in ours:
        assert ours[name] <= 1.02 * stocks[name] + 1e-6, name  # equal roundings differ in their ties and their order
