"""A faster pass through the encoder or decoder of diffusers' Wan VAE, on its own weights and with its results.

Activations stay channels-last, as [B,T,H,W,C], which convolutions and norms both prefer. A causal convolution's input
is written straight into the buffer that holds its history, and the convolution pads the picture itself. An upsampling
is folded into the convolution after it. On a CPU, where products are the whole cost, Winograd's method saves a third.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as stock
from torch import Tensor, nn

from mev_wan.models.offload import is_hooked

HISTORY = 2  # earlier frames that a causal convolution reads
WINOGRAD_CHANNELS = 64  # with fewer, its extra sums cost more than the products that it saves


def is_plain(coder: nn.Module) -> bool:
    """Whether it is diffusers' own throughout, with no wrapper or hook that `Coder` would bypass."""
    return all(
        type(module).__module__.startswith(("torch.nn.modules.", stock.__name__)) and not is_hooked(module)
        for module in coder.modules()
    )


class Coder:
    """Runs `vae.encoder` or `vae.decoder` in `dtype`. It copies each weight at first use, so it serves one call."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        self.network, self.dtype, self.plain = network, dtype, is_plain(network)
        self.copies: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def __call__(self, chunks: Sequence[Tensor], history: dict[Any, Any]) -> Tensor:
        """Successive chunks [B,C,T,H,W]. `history` starts empty, and carries the convolutions' last inputs onwards."""
        self.history = history
        return torch.cat([self._chunk(chunk) for chunk in chunks], 2)

    def _chunk(self, x: Tensor) -> Tensor:
        net, self.first, decodes = self.network, not self.history, hasattr(self.network, "up_blocks")
        if not self.plain:
            if self.first:
                self.history.update(dict.fromkeys(range(len(list(net.modules())))))
            return net(x, feat_cache=self.history, feat_idx=[0], **({"first_chunk": self.first} if decodes else {}))
        blocks = [net.mid_block, *net.up_blocks] if decodes else [*net.down_blocks, net.mid_block]
        hidden = self._run_all(blocks, self.causal(net.conv_in, x.movedim(1, -1).to(self.dtype)))
        return self.causal(net.conv_out, hidden, net.norm_out).movedim(-1, 1).to(x.dtype)

    def weights(self, conv: Any, change: Callable[[Tensor], Tensor] = lambda weight: weight) -> tuple[Tensor, Tensor]:
        if conv not in self.copies:
            weight = change(conv.weight)
            layout = torch.channels_last_3d if weight.ndim == 5 else torch.channels_last
            self.copies[conv] = weight.to(self.dtype, memory_format=layout), conv.bias.to(self.dtype)
        return self.copies[conv]

    def run(self, block: Any, x: Tensor) -> Tensor:
        match block:
            case stock.WanResidualBlock():
                update = self.causal(block.conv2, self.causal(block.conv1, x, block.norm1), block.norm2)
                return update.add_(x if block.in_dim == block.out_dim else self._conv3d(block.conv_shortcut, x))
            case stock.WanAttentionBlock():
                with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != block.proj.weight.dtype):
                    return block(x.movedim(-1, 1)).movedim(1, -1).contiguous()
            case stock.WanResample():
                return self._upsample(block, x) if block.mode.startswith("up") else self._downsample(block, x)
            case stock.WanMidBlock():
                return self._run_all([block.resnets[0], *block.attentions, block.resnets[1]], x)
            case stock.WanUpBlock():
                return self._run_all([*block.resnets, *(block.upsamplers or ())], x)
            case stock.WanResidualUpBlock() if block.upsampler is None:
                return self._run_all(block.resnets, x)
            case stock.WanResidualUpBlock():
                y = self._run_all([*block.resnets, block.upsampler], x)
                return y.add_(block.avg_shortcut(x.movedim(-1, 1), self.first).movedim(1, -1))
            case stock.WanResidualDownBlock():
                y = self._run_all([*block.resnets, *filter(None, [block.downsampler])], x)
                return y.add_(block.avg_shortcut(x.movedim(-1, 1)).movedim(1, -1))
        raise TypeError(f"Wan's VAE has no {type(block).__name__}")

    def causal(self, conv: Any, x: Tensor, norm: Any = None) -> Tensor:
        """conv(silu(norm(x))), or conv(x), over these frames and the two before them."""
        frames = x.new_empty(len(x), HISTORY + x.shape[1], *x.shape[2:])
        frames[:, :HISTORY] = self.history.get(conv, 0)
        new = frames[:, HISTORY:]
        if norm is None:
            new.copy_(x)
        else:
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_(min=max(1e-12, torch.finfo(x.dtype).tiny))
            gain = (norm.gamma.flatten() * norm.scale).to(x.dtype)
            F.silu(torch.div(x, length, out=new).mul_(gain), inplace=True)
        self.history[conv] = frames[:, -HISTORY:].clone()
        wide = min(conv.in_channels, conv.out_channels) >= WINOGRAD_CHANNELS and conv.kernel_size == (3, 3, 3)
        exact = x.is_cpu and x.element_size() >= 4  # in half precision Winograd's sums would round too much
        return self._winograd(conv, frames) if wide and exact else self._conv3d(conv, frames)

    def _winograd(self, conv: Any, frames: Tensor) -> Tensor:
        """F(2,3) along time, for one frame or an even number: two frames take four 2D convolutions in place of six."""
        count = frames.shape[1] - HISTORY
        weights, bias = self.weights(conv, _winograd_taps)
        taps = weights.chunk(4)

        def product(x: Tensor, tap: int) -> Tensor:  # the second product goes into both frames, so it adds the bias
            return _each_frame(lambda y: F.conv2d(y, taps[tap], bias if tap == 1 else None, padding=1), x)

        d0, d1, d2, d3 = (frames[:, first : first + count : 2] for first in range(4))
        m0, m1, m2 = product(d0 - d2, 0), product(d1 + d2, 1), product(d2 - d1, 2)
        out = m0.new_empty(len(m0), count, *m0.shape[2:])
        torch.add(m0.add_(m1), m2, out=out[:, 0::2])
        if count > 1:
            torch.sub(m1.sub_(m2), product(d1 - d3, 3), out=out[:, 1::2])
        return out

    def _run_all(self, blocks: Any, x: Tensor) -> Tensor:
        for block in blocks:
            x = self.run(block, x)
        return x

    def _conv3d(self, conv: Any, x: Tensor) -> Tensor:
        padding = 0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2
        return F.conv3d(x.movedim(-1, 1), *self.weights(conv), conv.stride, padding).movedim(1, -1).contiguous()

    def _upsample(self, block: Any, x: Tensor) -> Tensor:
        if block.mode == "upsample3d" and not self.first:  # the first frame stays one, and is no part of the history
            x = self.causal(block.time_conv, x).unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2)
        weight, bias = self.weights(block.resample[1], _fold_upsampling)
        return _each_frame(lambda frames: F.conv_transpose2d(frames, weight, bias, stride=2, padding=1), x)

    def _downsample(self, block: Any, x: Tensor) -> Tensor:
        pad, conv = block.resample
        x = _each_frame(lambda frames: F.conv2d(pad(frames), *self.weights(conv), conv.stride), x)
        if block.mode == "downsample3d":
            before, self.history[block] = self.history.get(block), x[:, -1:].clone()
            if before is not None:
                x = self._conv3d(block.time_conv, torch.cat([before, x], 1))
        return x


def _each_frame(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x.flatten(0, 1).movedim(-1, 1)).movedim(1, -1).contiguous().unflatten(0, x.shape[:2])


def _winograd_taps(weight: Tensor) -> Tensor:
    """[out,in,3,3,3] as the weights of four 2D convolutions, [4·out,in,3,3]."""
    a, b, c = weight.permute(2, 0, 3, 4, 1).contiguous()  # channels-last already, which spares a second slow copy
    return torch.cat([a, (a + c).add_(b).div_(2), (a + c).sub_(b).div_(2), c]).movedim(-1, 1)


def _fold_upsampling(weight: Tensor) -> Tensor:
    """A 3×3 convolution's weight [out,in,3,3], as that of a transposed convolution of stride 2, [in,out,4,4].

    Along each axis, doubling every pixel and then applying the taps (a, b, c) equals the transposed convolution with
    (c, b + c, a + b, a). An output pixel then takes four products in place of nine.
    """
    for axis in (2, 3):
        a, b, c = weight.unbind(axis)
        weight = torch.stack([c, b + c, a + b, a], axis)
    return weight.transpose(0, 1)
