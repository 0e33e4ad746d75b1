"""The files of an adapter and of a style LoRA, which can be read, checked and written without loading a model."""

import re
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from mev_wan.errors import DivergenceError, InputError, located
from mev_wan.files.content import hash_value, hash_weights
from mev_wan.files.layers import expanded
from mev_wan.files.stored import open_tensors, read_stored, save_tensors, write_stored
from mev_wan.models.few_steps import LEAST_SCALE, Distilled, recognise
from mev_wan.models.folder import NANO, download
from mev_wan.models.sampling import BindingName, Sampling, WindowSize

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter.json"
WEIGHTS = "adapter.safetensors"
EXPERT_PREFIXES = ("", "transformer_2.")  # of each tensor's name, for Wan2.2's high-noise and low-noise experts
PROBE = "base_probe"
PROBE_TOLERANCE = 0.01  # loading in bfloat16 moves a weight by at most 0.4%
WAN = "WanTransformer3DModel"
SHAPE_KEYS = ("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "text_dim", "in_channels")
PAPER_DESIGN = {"branch_rank": None, "captions_in_text": False, "given_frames": False}
PAPER_PRESETS = ("paper", "hard-mask", "plain-rope", "flat")
# The design's values in each earlier format of adapters and runs, which did not store them.
_IN_VERSION_2 = {"keyframes": False, "text_binding": "default", "lora_alpha": 32}
DESIGN_IN_VERSION: dict[Any, dict[str, Any]] = {1: PAPER_DESIGN | _IN_VERSION_2, 2: _IN_VERSION_2}


class AdapterDesign(BaseModel):
    """What an adapter adds to its base. The paper's presets start from the paper's design."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    lora_rank: int = Field(default=32, ge=0, le=4096)  # 0: the branch alone
    lora_alpha: PositiveFloat = 32  # left out, it is the rank
    lora_targets: tuple[str, ...] | None = None  # endings of linear layers' names; None for attention and feed-forward
    event_preset: BindingName = "default"  # the binding, or "flat" for the LoRA alone
    text_binding: BindingName = "default"  # if unset, `event_preset`, unless that is a paper's preset with a branch
    branch_rank: int | None = Field(default=8, ge=0, le=4096)  # None: full-rank; 0: no branch
    captions_in_text: bool = True  # the captions also join the host's text attention, as with no adapter
    given_frames: bool = True  # it is trained to go on from clean frames, and to lead into them
    keyframes: bool = True  # and to pass through pictures at any time, each one more frame of tokens
    window: WindowSize | None = None  # latent frames that self-attention reads; None for all

    @model_validator(mode="before")
    @classmethod
    def _preset_defaults(cls, given: Any) -> Any:
        is_papers = isinstance(given, dict) and str(given.get("event_preset")).partition("(")[0] in PAPER_PRESETS
        return PAPER_DESIGN | given if is_papers else given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        name = self.event_preset.partition("(")[0]
        follows = name not in PAPER_PRESETS or (self.branch_rank == 0 and name != "flat")
        in_text = self.event_preset if follows else "default"
        implied = {"lora_alpha": float(self.lora_rank or 1), "text_binding": in_text}
        # Not assigned, which would mark them as set. The declared defaults must stay: an adapter's hash omits them.
        vars(self).update({key: value for key, value in implied.items() if key not in self.model_fields_set})
        if not self.lora_rank and (name == "flat" or (self.branch_rank == 0 and self.text_binding == "default")):
            raise ValueError("with no branch the adapter is a LoRA alone, so lora_rank cannot be 0")
        if self.branch_rank is not None and not self.captions_in_text and self.event_preset != "flat":
            raise ValueError("only a full-rank branch (branch_rank null) works without captions_in_text")
        if not self.given_frames:
            self.keyframes = False
        return self

    @property
    def other_bindings(self) -> list[str]:
        """The bindings that it names, apart from "default" and a paper's preset on its branch."""
        branch = [] if self.event_preset in PAPER_PRESETS else [self.event_preset]
        return sorted({*branch, self.text_binding} - {"default"})


class AdapterConfig(BaseModel):
    """`adapter.json`."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: Literal[1, 2, 3] = 3
    host: str = WAN  # diffusers' class for the base's transformer
    base: str
    base_shape: dict[str, int]
    design: AdapterDesign
    trained_on: list[str] | None = None  # `video_mark`s of its training videos; None where it does not know them
    flow_shift: PositiveFloat | None = None  # of its training, and of sampling unless `sampling` has a shift
    sampling: Sampling | None = None  # None: the base's

    @cached_property
    def source(self) -> tuple[str, str] | None:
        """The name that finds it again, and a hash of its content. `find_adapter` sets it."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_versions(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("format_version") in (1, 2) and isinstance(given.get("design"), dict):
            return given | {"format_version": 3, "design": DESIGN_IN_VERSION[given["format_version"]] | given["design"]}
        return given

    def was_trained_on(self, *names: str) -> bool:
        """Whether it knows a training video by any of these ids or content hashes."""
        return not {*map(video_mark, names)}.isdisjoint(self.trained_on or ())

    def check_shape(
        self, folder: Path, base: str, transformer_config: dict[str, Any], other_base: bool = False
    ) -> None:
        """Wan's image models differ from its text models only in their input, so they count as another base."""
        for key, value in self.base_shape.items():
            if (found := transformer_config.get(key)) != value and not (other_base and key == "in_channels"):
                hint = "; to try it there, pass `allow_other_base=True`" * (key == "in_channels")
                fault = f"made for {self.base} ({key} {value}), not for {base} ({key} {found}){hint}"
                raise InputError(f"{folder}: {fault}")


class StyleLora(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    path: str  # empty for one that was loaded from tensors
    scale: float = 1.0
    low_noise: bool = Field(default=False, exclude_if=not_)  # it goes to Wan2.2's second expert

    @classmethod
    def parse(cls, text: str, low_noise: bool = False) -> "StyleLora":
        """`PATH` or `PATH:SCALE`."""
        path, colon, scale = text.rpartition(":")
        if not colon or not path.endswith(".safetensors") or scale.endswith(".safetensors"):
            return cls(path=text, low_noise=low_noise)
        try:
            return cls(path=path, scale=float(scale), low_noise=low_noise)
        except ValueError:  # pydantic's too, for a scale that is not finite
            raise InputError(f"{path}: its scale must be a number such as 0.8, not {scale!r}") from None

    def found(self) -> "StyleLora":
        """With its absolute path, once the file has been checked and its hash and name have been noted."""
        path = expanded(self.path)
        if path.suffix != ".safetensors" or (path.exists() and not path.is_file()):
            raise InputError(f"{path}: a LoRA must be a .safetensors file; pickled weights are never loaded")
        with open_tensors(path, "numpy"):
            found = StyleLora(path=str(path.absolute()), scale=self.scale, low_noise=self.low_noise)
        _ = found.content, found.distilled  # the file may change later, while its weights stay loaded
        return found

    @cached_property
    def content(self) -> str:
        return hash_weights(Path(self.path)) if self.path else ""

    @cached_property
    def distilled(self) -> Distilled | None:
        return recognise(self.path)

    @property
    def schedule(self) -> Distilled | None:
        return self.distilled if self.scale >= LEAST_SCALE else None


def video_mark(name: str) -> str:
    """A video's id or content hash, hashed, so that a published adapter does not list its owner's files."""
    return hash_value(name)[:16]


def find_adapter(name: str | Path, host: str = WAN, **hub_options: Any) -> tuple[Path, AdapterConfig]:
    """The folder and settings of a path, a Hub repo or a shipped adapter, after a check of its weights' header."""
    folder = NANO / "adapter" if name == "nano" else Path(name).expanduser()
    full_name = "nano" if folder == NANO / "adapter" else str(folder.resolve())
    if isinstance(name, str) and not folder.exists() and is_repo_id(name):
        folder, full_name = download("adapter", name, [CONFIG, WEIGHTS], hub_options), name
    if not (folder / CONFIG).is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter" / CONFIG).is_file() else ""
        raise InputError(f"{name}: not an adapter folder, which holds {CONFIG} and {WEIGHTS}{hint}")
    config = read_stored(folder / CONFIG, AdapterConfig)
    if config.host != host:
        raise InputError(f"{name}: made for {config.base}, a {config.host}, and not for a {host}")
    with located(name):
        try_bindings(*config.design.other_bindings)
    with open_tensors(folder / WEIGHTS, "numpy"):
        design = config.design.model_dump(exclude_defaults=True, exclude={"keyframes"})
        config.source = full_name, hash_value([hash_weights(folder / WEIGHTS), design])
    return folder, config


def try_bindings(*names: str | None) -> bool:
    """Refuse an unknown binding, or wrong arguments, before a model loads. True if any has weights."""
    if not any(names):
        return False
    from mev_wan.nn.bindings import make_binding  # it imports torch

    return any([list(make_binding(name).parameters()) for name in names if name])  # noqa: C419 (each is tried)


def is_repo_id(name: str) -> bool:
    """`owner/name`, unless the owner is a folder here: then it is a mistyped path, which need not be sent anywhere."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def write_adapter(folder: Path, config: AdapterConfig, tensors: dict[str, "Tensor"]) -> None:
    if broken := first_not_finite(tensors):
        raise DivergenceError(f"{broken} is not finite, so the adapter was not saved")
    write_stored(folder / CONFIG, config)
    save_tensors(folder / WEIGHTS, tensors)


def split_experts(tensors: dict[str, "Tensor"]) -> list[dict[str, "Tensor"]]:
    """A file's tensors for each transformer that it holds an adapter for, without their prefix."""
    prefix = EXPERT_PREFIXES[1]
    second = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return [{name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}, *filter(None, [second])]


def probe_row(weight: "Tensor") -> "Tensor":
    return weight.detach().flatten()[[n * weight.numel() // 16 for n in range(16)]].float().cpu()


def probes_agree(stored: "Tensor", found: "Tensor") -> bool:
    if stored.shape != found.shape or not (known := stored.any(1) & found.any(1)).any():
        return False
    return bool(((stored - found).norm(dim=1) <= PROBE_TOLERANCE * stored.norm(dim=1))[known].all())


def first_not_finite(weights: dict[str, "Tensor"]) -> str | None:
    return next((name for name, weight in weights.items() if not weight.isfinite().all()), None)
