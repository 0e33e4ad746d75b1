"""The event adapter's LoRA layer, and stand-ins for layers with LoRAs that merge them into one product.

The layer is not peft's, so diffusers' calls on style LoRAs (`set_adapters`, `fuse_lora`, `unload_lora_weights`) treat
it as part of the base model and leave it alone.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mev_wan.errors import InputError
from mev_wan.models.adapters.bindings import BINDING_PARTS
from mev_wan.models.adapters.branch import is_quantised
from mev_wan.models.offload import is_hooked

MAX_ROUNDING = 0.05  # the share of an update that merging it in half precision may lose
ROWS_CHECKED = 16
# A block's layers that never see the video's tokens. SLA's projection acts on sums over them.
ON_TEXT = ("attn2.to_k", "attn2.to_v", "add_k_proj", "add_v_proj", "proj_l")


class Update(NamedTuple):
    """scale · up · down, to be added to a weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


class LoraLinear(nn.Linear):
    """y = base(x) + scale · x·downᵀ·upᵀ. It shares `base`'s weights, under the same names."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias, self.scale = base.weight, base.bias, alpha / rank
        self.quantised = None if type(base) is nn.Linear else base  # GGUF's and bitsandbytes' layers unpack themselves
        down = nn.init.kaiming_uniform_(torch.empty(rank, self.in_features), a=math.sqrt(5))
        dtype = base.weight.dtype if base.weight.element_size() > 1 else torch.float32
        self.event_down = nn.Parameter(down.to(base.weight.device, dtype))
        self.event_up = nn.Parameter(self.event_down.new_zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows, device = x.reshape(-1, x.shape[-1]), x.device.type
        dtype = torch.get_autocast_dtype(device) if not x.is_meta and torch.is_autocast_enabled(device) else x.dtype
        base = [weight for weight in (self.weight, self.bias) if weight is not None]
        frozen = all(type(w) is nn.Parameter and w.dtype == dtype and not w.requires_grad for w in base)
        if frozen and self.quantised is None and not torch.compiler.is_compiling():
            rows, factors = rows.to(dtype), (self.event_down.to(dtype), (self.event_up * self.scale).to(dtype))
            y = _FrozenLinearWithLora.apply(rows, *factors, self.weight, self.bias)
            # The large product comes after everything is saved, so a checkpoint that ends here never recomputes it.
            y.detach().addmm_(rows.detach(), self.weight.T)
        else:
            y = (self.quantised or super().forward)(rows)
            low = linear(rows.to(y.dtype), self.event_down.to(y.dtype))
            y = torch.addmm(y, low, self.event_up.to(y.dtype).T, alpha=self.scale)
        return y.view(*x.shape[:-1], self.out_features)

    def plain(self, merged: bool) -> nn.Linear:
        """An ordinary layer with the base's weights, or with the update merged into a copy of them."""
        if merged and is_quantised(self.weight):
            raise InputError("an adapter cannot be merged into quantised weights: save it with save_event_adapter")
        if self.quantised is not None:
            return self.quantised
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        update = Update(self.event_down, self.event_up, self.scale)
        layer.weight = nn.Parameter(merge(self.weight, [update])) if merged else self.weight
        layer.bias = self.bias
        return layer


class _FrozenLinearWithLora(torch.autograd.Function):
    """The forward pass gives the bias and the LoRA's term, and the caller adds the frozen weight's product in place.
    The backward pass differentiates that whole sum. Accumulating in the products saves a pass over each activation."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        low = rows @ down.T
        ctx.save_for_backward(rows, low, down, up, weight)
        return linear(low, up, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, down, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the saved product has no graph for
            low = rows @ down.T
        low_grad = grad @ up
        rows_grad = (low_grad @ down).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        return rows_grad, low_grad.T @ rows, grad.T @ low, None, None


def merge(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """A new weight with the updates added."""
    for down, up, scale in updates:
        weight = torch.addmm(weight, up.to(weight.dtype), down.to(weight.dtype), alpha=scale)
    return weight


def add_lora(model: nn.Module, targets: Sequence[str], rank: int, alpha: float) -> list[str]:
    """Give a new LoRA to each linear layer whose name ends in one of `targets`, beneath any style LoRA.

    Returns the targets that match no layer.
    """
    matched = set()
    for name, layer in list(model.named_modules()):
        found = {target for target in targets if f".{name}".removesuffix(".base_layer").endswith(f".{target}")}
        if found and isinstance(layer, nn.Linear) and not is_ours(name):
            model.set_submodule(name, LoraLinear(layer, rank, alpha))
            matched |= found
    return [target for target in targets if target not in matched]


def is_ours(name: str) -> bool:
    """Whether a layer or a weight of this name belongs to the event adapter."""
    return ".event_" in name or name.partition(".")[0] in BINDING_PARTS


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}


def remove_lora(model: nn.Module) -> None:
    for name, layer in lora_layers(model).items():
        model.set_submodule(name, layer.plain(merged=False))


class MergedLinear:
    """A layer with LoRAs, as one product. A GPU merges at each pass, which costs far less than the product itself and
    keeps no second copy of the weights. The CPU merges once."""

    def __init__(self, base: Any, updates: list[Update], keep: bool) -> None:
        self.base, self.bias, self.updates = base, base.bias, updates
        self.kept = merge(self.base.weight, updates) if keep else None

    @property
    def weight(self) -> Tensor:
        return merge(self.base.weight, self.updates) if self.kept is None else self.kept

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@torch.no_grad()
def merged_linears(block: nn.Module, device: torch.device) -> dict[str, Any]:
    """For sampling on `device`: by name, a merged stand-in for each of the block's layers that has LoRAs."""
    return {
        name: MergedLinear(getattr(layer, "base_layer", layer), updates, keep=device.type == "cpu")
        for name, layer in block.named_modules()
        if not name.endswith(("base_layer", *ON_TEXT)) and (updates := updates_of(layer))
        if _survive_rounding(getattr(layer, "base_layer", layer), updates)
    }


def is_plain_linear(layer: Any) -> bool:
    """Whether the layer's `weight` and `bias` alone give its result."""
    plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not is_hooked(layer)
    return plain or type(layer) is MergedLinear


def updates_of(layer: Any) -> list[Update] | None:
    """All that a linear layer adds to its weight, or None if that cannot be merged: DoRA, or a quantised weight."""
    base = getattr(layer, "base_layer", layer)
    if type(base) not in (nn.Linear, LoraLinear) or type(base.weight) is not nn.Parameter:
        return None
    if is_hooked(layer) or is_hooked(base) or getattr(base, "quantised", None):
        return None
    own = [Update(base.event_down, base.event_up, base.scale)] if isinstance(base, LoraLinear) else []
    if base is layer:
        return own
    from peft.tuners import lora  # half a second, which only a model with a style LoRA need spend

    if type(layer) is not lora.Linear or (layer.merged and layer.disable_adapters):  # peft's next pass would unmerge it
        return None
    if layer.merged or layer.disable_adapters:
        return own
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if any(name in layer.lora_variant or layer.lora_bias[name] for name in names):
        return None
    return own + [Update(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in names]


_verdicts: WeakKeyDictionary[nn.Module, tuple[object, bool]] = WeakKeyDictionary()


def _survive_rounding(base: Any, updates: list[Update]) -> bool:
    """False where half precision would round much of a small update away. It is remembered, as it waits for the GPU."""
    if base.weight.element_size() >= 4:
        return True
    case = base.weight.dtype, [(id(update.up), update.scale) for update in updates]
    if (known := _verdicts.get(base)) is None or known[0] != case:
        rows = slice(None, None, max(1, base.out_features // ROWS_CHECKED))
        weight, some = base.weight[rows], [update._replace(up=update.up[rows]) for update in updates]
        exact = merge(weight.float(), some)
        survives = (merge(weight, some) - exact).norm() <= MAX_ROUNDING * (exact - weight).norm()
        known = _verdicts[base] = case, bool(survives)
    return known[1]
