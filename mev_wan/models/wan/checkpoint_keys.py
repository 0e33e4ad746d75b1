"""What the names of a transformer's weights say: their layout, and any sparse attention that they were trained with."""

import re
from collections.abc import Iterable
from pathlib import Path

from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.files.stored import open_tensors
from mev_wan.models.few_steps import name_of

# The layer that each kind of sparse attention adds to a block.
SPARSE_LAYERS = {"vsa": "to_gate_compress", "sla": "proj_l"}
_RUN_DENSE = re.compile(r"full.?attn|fastwan2.2.ti2v.5b", re.IGNORECASE)  # FastVideo runs these dense
_RENAMED = {
    r"img_emb\.emb_pos": "condition_embedder.image_embedder.pos_embed",
    r"(self_attn|attn1)\.(attn_op\.local_attn|attn_impl)\.proj_l": "proj_l",
    # FastVideo's own names, which its converter for TurboWan writes into a diffusers folder.
    r"^(blocks\.\d+)\.(to_[qkv]|to_out|norm_[qk])\.": r"\1.attn1.\2.",
    r"to_out\.(?!0)": "to_out.0.",
    r"ffn\.fc_in": "ffn.net.0.proj",
    r"ffn\.fc_out": "ffn.net.2",
    r"(mlp\.)?fc_in": "linear_1",
    r"(mlp\.)?fc_out": "linear_2",
    r"time_modulation\.linear": "time_proj",
    r"self_attn_residual_norm\.norm": "norm2",
}


def renamed(key: str) -> str:
    """Our name for a weight that diffusers' own conversion would miss."""
    for pattern, replacement in _RENAMED.items():
        key = re.sub(pattern, replacement, key)
    return key


def weight_files(path: Path) -> list[Path]:
    """The file itself, or a folder's shards without variants such as NAME.fp16.safetensors."""
    return sorted(file for file in path.glob("*.safetensors") if "." not in file.stem) if path.is_dir() else [path]


def stored_keys(path: Path) -> list[str]:
    """From the headers of a transformer's file or folder."""
    if path.suffix == ".gguf":
        require("gguf", "quantised")
        from gguf import GGUFReader

        try:
            return [tensor.name for tensor in GGUFReader(path).tensors]
        except (ValueError, IndexError) as error:
            raise InputError(f"{path}: truncated or damaged ({error})") from None
    keys = []
    for file in weight_files(path):
        with open_tensors(file, "numpy") as tensors:
            keys += tensors.keys()
    return keys


def sparse_kind(keys: Iterable[str], source: str | Path = "") -> str | None:
    """A key of SPARSE_LAYERS, or None for dense attention. `source` is the checkpoint's repo, folder or file."""
    found = (kind for key in keys for kind, layer in SPARSE_LAYERS.items() if f".{layer}." in key)
    return None if _RUN_DENSE.search(name_of(source)) else next(found, None)


def is_diffusers_layout(folder: Path) -> bool:
    """Whether diffusers' own class would load each of a folder's weights."""
    keys = stored_keys(folder)
    return not (sparse_kind(keys) or "blocks.0.to_q.weight" in keys)
