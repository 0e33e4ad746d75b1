"""Style LoRAs, active beside the event adapter."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.setup import StyleLora
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.timeline.fields import located

PREFIX = "transformer"


def load_style_loras(pipe: MEVWanPipeline, loras: Sequence[StyleLora]) -> None:
    """In any layout that diffusers reads for Wan. One that does not fit is an error; diffusers would only warn."""
    scales = dict.fromkeys(pipe.get_active_adapters(), 1.0)
    for number, lora in enumerate(loras, 1):
        path, name = Path(lora.path), f"style{number}"
        with located(path), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # the event adapter's
            try:
                weights, metadata = pipe.lora_state_dict(
                    str(path.parent), weight_name=path.name, use_safetensors=True, return_lora_metadata=True
                )
                _check_fit(pipe.transformer, weights)
                prefix = PREFIX if any(key.startswith(f"{PREFIX}.") for key in weights) else None
                pipe.transformer.load_lora_adapter(weights, prefix, adapter_name=name, metadata=metadata)
            except InputError:
                raise
            except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"not a LoRA for this model ({str(error).strip().splitlines()[0][:200]})") from None
        scales[name] = lora.scale
    if loras:
        pipe.transformer.set_adapters(list(scales), list(scales.values()))


def _check_fit(transformer: nn.Module, weights: dict[str, Tensor]) -> None:
    if not weights:
        raise InputError("it holds no LoRA weights")
    layers = dict(transformer.named_modules())
    for key, weight in weights.items():
        name, found, part = key.removeprefix(f"{PREFIX}.").replace(".lokr_", ".lora_").partition(".lora")
        if not found or (base := getattr(layers.get(name), "weight", None)) is None:
            raise InputError(f"not a LoRA for this model: nothing matches {key}")
        axis = {"_A.weight": 1, "_B.weight": 0}.get(part)
        if axis is not None and weight.shape[axis] != (size := base.shape[axis]):
            raise InputError(f"made for a model of another size: {key} has {weight.shape[axis]} channels, not {size}")
        if not weight.float().isfinite().all():
            raise InputError(f"{key} is not finite")
