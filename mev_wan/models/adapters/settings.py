"""An adapter's files, which can be read, checked and written without loading a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from mev_wan.errors import DivergenceError, InputError
from mev_wan.files.content import hash_value
from mev_wan.files.stored import open_tensors, read_stored, save_tensors, write_stored
from mev_wan.models.folder import NANO
from mev_wan.models.sampling import Sampling, WindowSize

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter.json"
WEIGHTS = "adapter.safetensors"
WAN = "WanTransformer3DModel"
SHAPE_KEYS = ("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "text_dim", "in_channels")


class AdapterDesign(BaseModel):
    """What an adapter adds to its base."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    lora_rank: int = Field(default=32, ge=0, le=4096)  # 0: the branch alone
    lora_alpha: PositiveFloat = 32
    event_preset: Literal["default", "paper", "hard-mask", "plain-rope", "flat"] = "default"  # flat: the LoRA alone
    window: WindowSize | None = None  # latent frames that self-attention reads; None for all

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if self.event_preset == "flat" and not self.lora_rank:
            raise ValueError("the flat preset is a LoRA alone, so lora_rank cannot be 0")
        return self


class AdapterHeader(BaseModel):
    """What an adapter's settings hold on any host."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: Literal[1] = 1
    host: str = WAN  # diffusers' class for the base's transformer
    base: str
    base_shape: dict[str, int]
    design: AdapterDesign
    trained_on: list[str] | None = None  # `video_mark`s of its training videos; None where it does not know them

    def was_trained_on(self, *names: str) -> bool:
        """Whether it knows a training video by any of these ids or content hashes."""
        return not {*map(video_mark, names)}.isdisjoint(self.trained_on or ())

    def check_shape(self, folder: Path, base: str, transformer_config: dict[str, Any]) -> None:
        for key, value in self.base_shape.items():
            if (found := transformer_config.get(key)) != value:
                raise InputError(f"{folder}: made for {self.base} ({key} {value}), not for {base} ({key} {found})")


class AdapterConfig(AdapterHeader):
    """A Wan adapter also says how to sample with it."""

    flow_shift: PositiveFloat
    sampling: Sampling


def video_mark(name: str) -> str:
    """A video's id or content hash, hashed, so that a published adapter does not list its owner's files."""
    return hash_value(name)[:16]


def find_adapter(name: str | Path) -> tuple[Path, AdapterConfig]:
    """A Wan adapter's folder and settings."""
    folder, _ = find_adapter_for(WAN, name)
    return folder, read_stored(folder / CONFIG, AdapterConfig)


def find_adapter_for(host: str, name: str | Path) -> tuple[Path, AdapterHeader]:
    """The folder ("nano" is the shipped one) and its settings, once its weights' file is seen to be whole."""
    folder = NANO / "adapter" if name == "nano" else Path(name).expanduser()
    if not (folder / CONFIG).is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter" / CONFIG).is_file() else ""
        raise InputError(f"{folder}: not an adapter folder, which holds {CONFIG} and {WEIGHTS}{hint}")
    header = read_stored(folder / CONFIG, AdapterHeader)
    if header.host != host:
        raise InputError(f"{folder}: made for {header.base}, a {header.host}, and not for a {host}")
    with open_tensors(folder / WEIGHTS, "numpy"):
        return folder, header


def write_adapter(folder: Path, config: AdapterHeader, tensors: dict[str, "Tensor"]) -> None:
    if broken := first_not_finite(tensors):
        raise DivergenceError(f"{broken} is not finite, so the adapter was not saved")
    write_stored(folder / CONFIG, config)
    save_tensors(folder / WEIGHTS, tensors)


def first_not_finite(weights: dict[str, "Tensor"]) -> str | None:
    return next((name for name, weight in weights.items() if not weight.isfinite().all()), None)
