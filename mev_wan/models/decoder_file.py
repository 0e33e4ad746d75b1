"""Recognising a tiny decoder's file from its name and header, without torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError
from mev_wan.files.stored import open_tensors

# By the VAE's latent channels, patch size, and strides in space and time.
_PUBLISHED: dict[tuple[int, ...], str] = {(16, 1, 8, 4): "taew2_1", (48, 2, 16, 4): "taew2_2"}
_VAE_DEFAULTS = {"z_dim": 16, "patch_size": 1, "scale_factor_spatial": 8, "scale_factor_temporal": 4}
_TENSORS = 64  # of the decoder; a file may hold an encoder too


def check_decoder_file(path: Path, vae_config: Mapping[str, Any]) -> bool:
    """Refuse all but a tiny decoder for this VAE. Return whether it is lightx2v's, which takes unnormalised latents.

    lightx2v's, madebyollin's and HunyuanVideo's all have the same tensors, so only the name tells them apart.
    """
    channels, patch, *_ = design = tuple(vae_config.get(key) or default for key, default in _VAE_DEFAULTS.items())
    if (wanted := _PUBLISHED.get(design)) is None:
        raise InputError(f"{path}: tiny decoders serve the VAEs of Wan2.1 and Wan2.2, and this model has another")
    advice = f"this model takes {wanted}.safetensors or light{wanted}.safetensors"
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise InputError(f"{path}: not a .safetensors file; {advice}")
    with open_tensors(path, "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (not a dict)
    ends = {"decoder.1.weight": [256, channels, 3, 3], "decoder.22.weight": [3 * patch**2, 64, 3, 3]}
    if sum(key.startswith("decoder.") for key in shapes) != _TENSORS or not ends.keys() <= shapes.keys():
        raise InputError(f"{path}: its tensors are not those of a tiny decoder that is supported; {advice}")
    if any(shapes[key] != shape for key, shape in ends.items()):
        raise InputError(f"{path}: this tiny decoder is for another VAE; {advice}")
    name = re.search(r"(light)?taew2[_.]?[12]", path.name.lower())
    if name is None or ("light" in path.name.lower() and not name[1]):
        raise InputError(f"{path}: only the published name tells which latents a tiny decoder reads; {advice}")
    return bool(name[1])
