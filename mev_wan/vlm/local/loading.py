"""Loading an image-text model from its folder."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from mev_wan.errors import InputError
from mev_wan.vlm.local.chat import Chat
from mev_wan.vlm.local.folder import first_line


def load(folder: Path, max_side: int, dtype: torch.dtype) -> tuple[Any, Chat]:
    """Reads only safetensors, and runs no code from the folder."""
    try:
        chat = Chat(folder, max_side)
        network, report = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises a dozen kinds for a wrong or damaged folder
        raise InputError(f"{folder}: cannot be loaded as a vision-language model: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder}: its weights lack {len(missing)} tensors, such as {missing[0]}")
    return network, chat


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it; emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32
