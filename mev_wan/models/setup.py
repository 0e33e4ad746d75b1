"""Which model makes a video, and how. All of it is checked from small files, with no torch and no weights."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from mev_wan.errors import InputError
from mev_wan.stored import open_tensors


class StyleLora(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    path: str
    scale: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "StyleLora":
        """`PATH` or `PATH:SCALE`."""
        path, colon, scale = text.rpartition(":")
        if not colon or not path.endswith(".safetensors") or scale.endswith(".safetensors"):
            return cls(path=text)
        try:
            if math.isfinite(float(scale)):
                return cls(path=path, scale=float(scale))
        except ValueError:
            pass
        raise InputError(f"{path}: its scale must be a number such as 0.8, not {scale!r}")

    def found(self) -> "StyleLora":
        """With its absolute path, once the file is seen to be whole."""
        path = Path(self.path).expanduser()
        if path.suffix != ".safetensors" or path.is_dir():
            raise InputError(f"{path}: a LoRA must be a .safetensors file; pickled weights are never loaded")
        with open_tensors(path, "numpy"):
            return StyleLora(path=str(path.absolute()), scale=self.scale)


class Setup(BaseModel):
    """All that decides a video, apart from its request."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    adapter: str | None = None  # None is the model folder's own, if it has one; "none" is none
    allow_other_base: bool = False
    flat: bool = False
    loras: tuple[StyleLora, ...] = ()
    self_attention: Literal["auto", "dense", "windowed"] = "auto"
    preset: Literal["exact", "fast"] = "exact"
    vae_tiling: bool = False
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # None suits the device

    def replace(self, **changes: Any) -> "Setup":
        """A copy with each change that is not None."""
        return Setup(**dict(self) | {key: value for key, value in changes.items() if value is not None})


class Runtime(NamedTuple):
    """Where and how fast it is made."""

    device: str | None = None
    offload: str | None = None  # "none", "text", "model", "group" or "sequential"; None chooses one that fits
    compile: bool = False
    attention_backend: str | None = None
    check_memory: bool = True
    batch: bool = True  # of toy sizes; it changes the rounding of a few pixels
