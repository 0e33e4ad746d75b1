"""The options of `generate`, beyond those of sampling. Each is declared once, in the group that uses it."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mev_wan.errors import InputError
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.folder import ModelFolder
from mev_wan.models.given import Given
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import Method
from mev_wan.options import check_options, option, options_of, pick

MAX_SEEDS = 256


def _name(value: Any) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("must be a name or a path")
    return str(value)


def _seeds(value: Any) -> Any:
    """Text such as "1-8" or "3,5-7"."""
    if isinstance(value, str):
        if not re.fullmatch(
            r"[0-9]{1,20}([-–][0-9]{1,20})?(,[0-9]{1,20}([-–][0-9]{1,20})?)*", text := value.replace(" ", "")
        ):
            raise ValueError("must be numbers or ranges, such as 1-8 or 3,5")
        spans = (re.split("[-–]", part) for part in text.split(","))
        value = chain.from_iterable(range(int(span[0]), int(span[-1]) + 1) for span in spans)
    seeds = list(islice(value, MAX_SEEDS + 1)) if isinstance(value, Iterable) else []
    if not 0 < len(seeds) <= MAX_SEEDS or not all(type(seed) is int and 0 <= seed < 2**64 for seed in seeds):
        raise ValueError(f"must hold 1 to {MAX_SEEDS} seeds, such as 1-8")
    return tuple(dict.fromkeys(seeds))


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)]


class Setup(Method):
    """The weights, and how they are run. Videos with the same setup share one loaded pipeline."""

    model: Name = option(..., "a Wan pipeline in diffusers' layout", "nano|nano-turbo|REPO|DIR")
    transformer: Name | None = option(
        None, "a safetensors or GGUF file, in the place of the model's", "FILE", exclude_if=not_
    )
    transformer_2: Name | None = option(None, "the same for Wan2.2's low-noise expert", "FILE", exclude_if=not_)
    adapter: Name | None = option(None, "by default the one that ships with the model, if any", "DIR|REPO|none")
    allow_other_base: bool = option(False, "use the adapter on a fine-tune of its base")
    loras: tuple[StyleLora, ...] = ()
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None, "the transformer's; by default it suits the device"
    )

    def model_folder(self) -> ModelFolder:
        return ModelFolder.find(self.model).with_files(transformer=self.transformer, transformer_2=self.transformer_2)


class Runtime(BaseModel):
    """Where and how fast videos are made."""

    model_config = ConfigDict(frozen=True)

    device: str | None = option(None, "such as cpu or cuda:1; by default the GPU, if there is one")
    offload: Literal["none", "text", "model", "group", "sequential"] | None = option(
        None, "each saves more GPU memory, and is slower; by default the first that fits"
    )
    compile: bool = option(False, "compile the transformer's block first")
    attention_backend: str | None = option(None, "one of diffusers'; by default torch chooses", "NAME")
    memory_check: bool = option(True, "refuse a request that seems not to fit")
    batch: bool = option(True, "make toy sizes several at a time, which changes the rounding of a few pixels")
    context_parallel: bool | None = option(None, "all ranks work on each video; the default if there is only one video")
    resume: bool = option(False, "keep the videos that are already made as asked")
    overwrite: bool = option(False, "replace videos that exist")


class Styles(BaseModel):
    """What `setup_from` turns into `Setup.loras`."""

    lora: Names = option([], "a style LoRA in safetensors; may be repeated", "FILE[:SCALE]|none")
    lora_2: Names = option([], "the same for Wan2.2's low-noise expert", "FILE[:SCALE]|none")


class OneVideo(BaseModel):
    """Options that make no sense for a set of prompts."""

    seed: int = option(0, "of the noise", ge=0, lt=2**64)
    seeds: Annotated[tuple[int, ...], BeforeValidator(_seeds)] = option(
        (), "several tries in one load, with a contact sheet", "1-8"
    )
    from_video: Name | None = option(
        None, "edit this video: take its settings, and make again only what differs", "VIDEO", "from"
    )
    keep_pictures: bool = option(True, "an edit keeps its source's `image`, `last_image` and `reference`")
    caption: str | None = option(None, "a new caption for the event that `redo` numbers", "TEXT")
    switch_frames: str | None = option(None, "a LongLive file's switch_frame_indices", "40,80")


class FromPython(BaseModel):
    extra: Mapping[str, Any] = Field(default={}, description="more keys for each video's record")
    distributed: bool = option(False, "share the work among the ranks of torchrun or srun, as the command does")


SHARED = options_of(Setup, Styles, Sampling, Runtime)  # with `records generate` and `experiment`
COMMAND = {**options_of(OneVideo, Given), **SHARED}
OPTIONS = {**COMMAND, **options_of(FromPython)}
FOR_LOADING = {*Setup.model_fields, *Styles.model_fields, "device", "offload", "compile", "attention_backend"}
FOR_LOADING -= Method.model_fields.keys()  # a loaded pipeline takes these with each call


def generation_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are not None, checked. A loaded pipeline that was given as `model` is under "pipeline"."""
    if hasattr(pipe := keywords.get("model"), "encode_request"):
        return check_options({**keywords, "model": None}, OPTIONS) | {"pipeline": pipe}
    if hasattr(pipe, "transformer"):
        raise InputError("`model` takes an MEVWanPipeline: make one with MEVWanPipeline.from_pipe(pipeline)")
    return check_options(keywords, OPTIONS)


def setup_from(options: Mapping[str, Any], recorded: Setup | None = None) -> Setup:
    """The setup that the options ask for. What they leave out comes from the `recorded` one."""
    if recorded is None and "model" not in options:
        raise InputError("give `model`: nano, a Hub repo or a folder")
    loras = []
    for low_noise, key in enumerate(("lora", "lora_2")):
        kept = [lora for lora in recorded.loras if lora.low_noise == low_noise] if recorded else []
        given = [StyleLora.parse(text, bool(low_noise)) for text in options.get(key, ()) if text != "none"]
        loras += given if key in options else kept
    changes = pick(Setup, options) | {"loras": loras}
    if any(map(options.get, ("flat", "adapter", "binding"))):  # each replaces the binding that was recorded
        changes = {"flat": False, "adapter": "none", "binding": None} | changes
    return Setup.model_validate(dict(recorded or {}) | changes)
