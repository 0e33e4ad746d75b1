"""A faster pass through the encoder or decoder of diffusers' Wan VAE, on its own weights and with its results.

Activations stay channels-last, as [B,T,H,W,C], which convolutions and norms both prefer. A convolution's result stays
`Unsummed` until one op adds its bias and skip, normalises it and writes the next convolution's inputs. Winograd's
method makes the wide convolutions 2D, with a third fewer products. An upsampling is folded into its convolution.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as stock
from torch import Tensor, nn

from mev_kernels.vae import HISTORY, Unsummed, between_convolutions
from mev_wan.models.offload import is_hooked

WINOGRAD_CHANNELS = 64  # with fewer, its extra sums cost more than the products that it saves


def is_plain(coder: nn.Module) -> bool:
    """Whether it is diffusers' own throughout, with no wrapper or hook that `Coder` would bypass."""
    return all(
        type(module).__module__.startswith(("torch.nn.modules.", stock.__name__)) and not is_hooked(module)
        for module in coder.modules()
    )


class Coder:
    """Runs `vae.encoder` or `vae.decoder` in `dtype`. It copies each weight at first use, so it serves one call."""

    def __init__(self, network: Any, dtype: torch.dtype, backend: str = "auto") -> None:
        self.network, self.dtype, self.backend, self.plain = network, dtype, backend, is_plain(network)
        self.copies: dict[nn.Module, Any] = {}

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
        hidden = self._run_all(blocks, self._causal(net.conv_in, Unsummed([x.movedim(1, -1).to(self.dtype)])))
        return self._sum(self._causal(net.conv_out, hidden, net.norm_out)).movedim(-1, 1).to(x.dtype)

    def _run_all(self, blocks: Any, x: Unsummed) -> Unsummed:
        for block in blocks:
            x = self._run(block, x)
        return x

    def _run(self, block: Any, x: Unsummed) -> Unsummed:
        match block:
            case stock.WanResidualBlock():
                y = self._causal(block.conv2, self._causal(block.conv1, x, block.norm1, keep=True), block.norm2)
                skip = x.parts.pop()
                y.skip = skip if block.in_dim == block.out_dim else self._linear(block.conv_shortcut, skip)
                return y
            case stock.WanAttentionBlock():
                skip = self._sum(x)
                normed = F.rms_norm(skip, [block.dim], block.norm.gamma.flatten().to(self.dtype), eps=1e-24)
                q, k, v = self._linear(block.to_qkv, normed).flatten(2, 3).chunk(3, -1)  # each frame acts as a head
                attended = F.scaled_dot_product_attention(q, k, v).reshape(skip.shape)
                return Unsummed([self._linear(block.proj, attended)], skip=skip)
            case stock.WanResample():
                return self._upsample(block, x) if block.mode.startswith("up") else self._downsample(block, x)
            case stock.WanMidBlock():
                return self._run_all([block.resnets[0], *block.attentions, block.resnets[1]], x)
            case stock.WanUpBlock():
                return self._run_all([*block.resnets, *(block.upsamplers or ())], x)
            case stock.WanResidualUpBlock() if block.upsampler is None:
                return self._run_all(block.resnets, x)
            case stock.WanResidualUpBlock():
                start, y = self._sum(x), self._run_all([*block.resnets, block.upsampler], x)
                y.skip = block.avg_shortcut(start.movedim(-1, 1), self.first).movedim(1, -1)
                return y
            case stock.WanResidualDownBlock():
                start, y = self._sum(x), self._run_all([*block.resnets, *filter(None, [block.downsampler])], x)
                return Unsummed([self._sum(y)], skip=block.avg_shortcut(start.movedim(-1, 1)).movedim(1, -1))
        raise TypeError(f"Wan's VAE has no {type(block).__name__}")

    def _causal(self, conv: Any, x: Unsummed, norm: Any = None, keep: bool = False) -> Unsummed:
        """conv(silu(norm(x))), or conv(x), over these frames and the two before them. `keep` keeps x's sum in x."""
        if conv not in self.history:
            self.history[conv] = x.parts[0].new_zeros(x.shape[0], HISTORY, *x.shape[2:])
        if norm is not None and norm not in self.copies:
            self.copies[norm] = (norm.gamma.flatten() * norm.scale).to(self.dtype)
        wide = min(conv.in_channels, conv.out_channels) >= WINOGRAD_CHANNELS and conv.kernel_size == (3, 3, 3)
        # bfloat16 would round Winograd's sums too much, and float32 on a GPU is to round as diffusers' does.
        winograd = wide and (self.dtype == torch.float16 or (x.parts[0].is_cpu and self.dtype != torch.bfloat16))
        inputs = between_convolutions(x, self.history[conv], self.copies.get(norm), winograd, keep, self.backend)
        if winograd:
            weights, bias = self._weights(conv, _winograd_weights)
            # The first frame's history is zero, so the second input is that frame, and only the last weight meets it.
            taps, inputs = (weights.chunk(4)[3:], inputs[1:2]) if self.first else (weights.chunk(4), inputs)
            return Unsummed([_each_frame(F.conv2d, inputs.pop(0), tap, padding=1) for tap in taps[: len(inputs)]], bias)
        if conv is self.network.conv_out and self.dtype == torch.float16:  # cuDNN is slow in 3D with few channels
            weight, bias = self._weights(conv, _taps_as_channels)
            a, b, c = _each_frame(F.conv2d, inputs[0], weight, padding=1).split(conv.out_channels, -1)[:3]
            return Unsummed([a[:, :-2].float() + b[:, 1:-1] + c[:, 2:] + bias])
        return self._conv3d(conv, inputs[0])

    def _upsample(self, block: Any, x: Unsummed) -> Unsummed:
        if block.mode == "upsample3d" and not self.first:  # the first frame stays one, and is no part of the history
            frames = self._sum(self._causal(block.time_conv, x)).unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2)
        else:
            frames = self._sum(x)
        weight, bias = self._weights(block.resample[1], fold_upsampling)
        return Unsummed([_each_frame(F.conv_transpose2d, frames, weight, stride=2, padding=1)], bias)

    def _downsample(self, block: Any, x: Unsummed) -> Unsummed:
        (pad, conv), (weight, bias) = block.resample, self._weights(block.resample[1])
        x = Unsummed([_each_frame(lambda frames: F.conv2d(pad(frames), weight, None, conv.stride), self._sum(x))], bias)
        if block.mode == "downsample3d":
            before, self.history[block] = self.history.get(block), self._sum(x)[:, -1:].clone()
            if before is not None:
                x = self._conv3d(block.time_conv, torch.cat([before, self._sum(x)], 1))
        return x

    def _sum(self, x: Unsummed) -> Tensor:
        between_convolutions(x, backend=self.backend)
        return x.parts[0]

    def _conv3d(self, conv: Any, x: Tensor) -> Unsummed:
        (weight, bias), padding = self._weights(conv), (0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2)
        y = F.conv3d(x.movedim(-1, 1), weight, None, conv.stride, padding)
        return Unsummed([y.movedim(1, -1).contiguous()], bias)

    def _linear(self, conv: Any, x: Tensor) -> Tensor:
        weight, bias = self._weights(conv)
        return F.linear(x, weight.flatten(1), bias)

    def _weights(self, conv: Any, change: Callable[[Tensor], Tensor] = lambda weight: weight) -> tuple[Tensor, Tensor]:
        if conv not in self.copies:
            self.copies[conv] = channels_last(change(conv.weight), self.dtype), conv.bias.to(self.dtype)
        return self.copies[conv]


def channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format={4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim))


def _each_frame(function: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    y = function(x.flatten(0, 1).movedim(-1, 1), *arguments, **options)
    return y.movedim(1, -1).contiguous().unflatten(0, x.shape[:2])


def _winograd_weights(weight: Tensor) -> Tensor:
    """[out,in,3,3,3] as the weights of four 2D convolutions, [4·out,in,3,3]."""
    a, b, c = weight.permute(2, 0, 3, 4, 1).contiguous()  # channels-last already, which spares a second slow copy
    return torch.cat([a, (a + c).add_(b).div_(2), (a + c).sub_(b).div_(2), c]).movedim(-1, 1)


def _taps_as_channels(weight: Tensor) -> Tensor:
    """[out,in,3,3,3] as one 2D convolution's weight, [3·out,in,3,3], padded to the multiple of 8 that cuDNN wants."""
    return F.pad(weight.movedim(2, 0).flatten(0, 1), (0, 0, 0, 0, 0, 0, 0, -3 * len(weight) % 8))


def fold_upsampling(weight: Tensor) -> Tensor:
    """A 3×3 convolution's weight [out,in,3,3], as that of a transposed convolution of stride 2, [in,out,4,4].

    Along each axis, doubling every pixel and then applying the taps (a, b, c) equals the transposed convolution with
    (c, b + c, a + b, a). An output pixel then takes four products in place of nine.
    """
    for axis in (2, 3):
        a, b, c = weight.unbind(axis)
        weight = torch.stack([c, b + c, a + b, a], axis)
    return weight.transpose(0, 1)
