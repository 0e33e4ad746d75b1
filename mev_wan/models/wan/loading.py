"""The pipeline's weights: loading and saving the model, its event adapter and style LoRAs, each with its settings."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from diffusers.utils import get_adapter_name
from torch import Tensor
from transformers import PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.errors import InputError, located
from mev_wan.files.atomic import write_text
from mev_wan.models.adapters.lora import remove_lora
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.models.adapters.styles import find_style, fit_style, read_style
from mev_wan.models.adapters.weights import adapter_tensors, config_of, load_adapter, save_adapter
from mev_wan.models.few_steps import LEAST_SCALE, recognise
from mev_wan.models.folder import COMPONENTS, HUB_OPTIONS, ModelFolder
from mev_wan.models.sampling import (
    FILENAME,
    PUBLISHED_SHIFT,
    Sampling,
    SamplingFile,
    makers_advice,
)
from mev_wan.models.vocabulary import readable_advice
from mev_wan.models.wan.samplers import make_scheduler, scheduler_shift
from mev_wan.models.wan.text import TimelineEncoding
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel

_SETTINGS = (
    *("sampling", "flat", "base_name", "base_frames", "adapter_window", "merged_given_frames"),
    *("_advice", "_own_scheduler", "_base", "_schedule", "_lora_schedules", "_fused_schedule"),
)


class _BaseSettings(NamedTuple):
    """What an adapter replaces, and unloading it brings back."""

    sampling: Sampling
    advice: dict[str, Any]
    flat: bool
    shift: float


class WanLoading(TimelineEncoding):
    scheduler: SchedulerMixin

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_encoder: UMT5EncoderModel,
        vae: AutoencoderKLWan,
        scheduler: SchedulerMixin,
        transformer: WanTransformer3DModel | None = None,
        transformer_2: WanTransformer3DModel | None = None,
        boundary_ratio: float | None = None,
        expand_timesteps: bool = False,
    ) -> None:
        # No event branch until an adapter brings one: untrained, it would cost memory and ignore the events.
        first, second = (
            MEVWanTransformer3DModel.from_wan(model, event_preset=None)
            if type(model) is WanTransformer3DModel
            else model
            for model in (transformer, transformer_2)
        )
        super().__init__(tokenizer, text_encoder, vae, scheduler, first, second, boundary_ratio, expand_timesteps)
        model, shift = first or second, scheduler_shift(scheduler)
        advice = {} if model is None else makers_advice(self.config, model.config, shift)
        self._advice = readable_advice(advice, getattr(tokenizer, "backend_tokenizer", None))  # for timelines alone
        self.sampling = Sampling(**self._advice)
        self.base_frames = self.sampling.num_frames  # the length that the base was trained on
        self.adapter_window: int | None = None  # latent frames, if the adapter was trained with a window
        self.base_name = "this model"
        self._own_scheduler = scheduler, PUBLISHED_SHIFT  # any other scheduler or shift is the user's choice
        self._base: _BaseSettings | None = None
        self.merged_given_frames = False  # an adapter that has learned them is merged into the weights
        self._schedule: dict[str, Any] = {}  # a distilled base's few steps
        self._lora_schedules: dict[tuple[str, str], dict[str, Any]] = {}  # each LoRA's, by its transformer and name
        self._fused_schedule: dict[str, Any] = {}  # that of a LoRA which was fused and then unloaded

    @classmethod
    def _class_for(cls, transformer_config: dict[str, Any]) -> Any:
        return cls

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Self:
        """Load "nano", or any stock Wan repo or folder, with the sampling defaults that it carries.

        `transformer` may be the path of a checkpoint in one safetensors or GGUF file.
        """
        hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
        folder = ModelFolder.find(pretrained_model_name_or_path, **hub_options)
        if isinstance(kwargs.get("transformer"), str | Path):
            folder = replace(folder, transformer_file=Path(kwargs.pop("transformer")).expanduser())
        stored = folder.stored
        kwargs.setdefault("use_safetensors", True)
        path = folder.fetch([part for part in COMPONENTS if part not in kwargs])
        for part in {"transformer", "transformer_2"} - kwargs.keys():
            dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))
            dtype = dtype.get(part, dtype.get("default")) if isinstance(dtype, dict) else dtype
            if part == "transformer" and (file := folder.transformer_file):
                kwargs[part] = MEVWanTransformer3DModel.from_single_file(
                    file, config=str(path), subfolder=part, dtype=dtype or torch.float32
                )
            elif (path / part).is_dir() and "event_preset" in folder.config(part):  # diffusers loads only its classes
                kwargs[part] = MEVWanTransformer3DModel.from_pretrained(path / part, dtype=dtype)
        pipe = super(WanLoading, cls._class_for(folder.config("transformer"))).from_pretrained(str(path), **kwargs)
        pipe._advice, pipe.flat, pipe.base_name = folder.advice, stored.flat, folder.name
        pipe._advice = readable_advice(pipe._advice, getattr(pipe.tokenizer, "backend_tokenizer", None))
        pipe._schedule, pipe.merged_given_frames = folder.schedule, stored.given_frames
        pipe.sampling = stored.sampling.replace(**pipe._advice).replace(**pipe._schedule)
        pipe.base_frames, pipe.adapter_window = stored.base_frames or stored.sampling.num_frames, stored.window
        pipe._own_scheduler = None if "scheduler" in kwargs else pipe.scheduler, folder.flow_shift
        if folder.merged_lora is not None and pipe.transformer is not None:
            pipe.load_lora_weights(folder.merged_lora)
            pipe.fuse_lora()
            pipe.unload_lora_weights()
        return pipe

    @classmethod
    def from_pipe(cls, pipeline: WanPipeline, **kwargs: Any) -> Self:
        # diffusers would drop a transformer whose class is not exactly the one that `__init__` names.
        transformers = {part: getattr(pipeline, part, None) for part in ("transformer", "transformer_2")}
        config = next(filter(None, transformers.values())).config
        pipe = super(WanLoading, cls._class_for(config)).from_pipe(pipeline, **transformers | kwargs)
        if isinstance(pipeline, WanLoading):
            for name in _SETTINGS:
                setattr(pipe, name, getattr(pipeline, name))
        return pipe

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """The event adapter is saved as part of the model."""
        if any(getattr(model, "peft_config", None) for model in self._experts):  # peft's names would not load again
            raise InputError("merge the LoRA before saving the pipeline: pipe.fuse_lora(); pipe.unload_lora_weights()")
        settings = self.sampling.replace(shift=self._chosen_shift(), **self._fused_schedule)
        advised = self._advised(settings)  # left out, so that they go on applying to timelines alone
        stored = SamplingFile(
            sampling=settings,
            flat=self.flat,
            base_frames=self.base_frames,
            window=self.adapter_window,
            given_frames=self.takes_given_frames,
        )
        left_out = {"sampling": advised if "guidance_scale" in advised else set()}
        write_text(Path(save_directory) / FILENAME, stored.model_dump_json(indent=1, exclude=left_out) + "\n")
        for part in ("transformer", "transformer_2"):
            if getattr(self, part) is not None:  # the index may name only diffusers' own classes
                self.register_to_config(**{part: ("diffusers", "WanTransformer3DModel")})
        super().save_pretrained(save_directory, **kwargs)

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | Path | dict[str, Tensor],
        adapter_name: str | None = None,
        hotswap: bool = False,
        load_into_transformer_2: bool = False,
        **kwargs: Any,
    ) -> None:
        """As stock's, but it reads more layouts, and applies every tensor or refuses the file."""
        part = "transformer_2" if load_into_transformer_2 else "transformer"
        if (model := getattr(self, part)) is None:
            raise InputError(f"{self.base_name} has no second transformer")
        source = pretrained_model_name_or_path_or_dict
        path = None if isinstance(source, dict) else find_style(source, **kwargs)
        tensors, settings = (source, {}) if isinstance(source, dict) else read_style(path)  # type: ignore[arg-type]
        name = adapter_name or get_adapter_name(model)
        with located(path or "the LoRA"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # of an earlier style
            style = fit_style(model, tensors, settings)
            model.unfuse_qkv_projections()  # a fused copy would miss the LoRA
            self.load_lora_into_transformer(style.factors, model, name, self, hotswap=hotswap)
            model.style_offsets.add(model, name, style.offsets)
        self._lora_schedules[part, name] = recognise(path) or (recognise(source) if path else {})

    def unload_lora_weights(self, *args: Any, **kwargs: Any) -> None:
        """A distilled LoRA that is fused stays in the weights, and so its few steps stay."""
        self._fused_schedule = self._lora_schedule(only_fused=True)
        super().unload_lora_weights(*args, **kwargs)

    def load_event_adapter(self, adapter: str | Path, allow_other_base: bool = False, **hub_options: Any) -> None:
        """Load a folder, a Hub repo or "nano", in the place of any other adapter, and take on its sampling settings."""
        folder, config = find_adapter(adapter, **hub_options)
        load_adapter(self._experts, folder, config, self.base_name, allow_other_base or bool(self._schedule))
        self._base = self._base or _BaseSettings(self.sampling, self._advice, self.flat, self._own_scheduler[1])
        self.flat, self.adapter_window = config.design.event_preset == "flat", config.design.window
        self.use_settings(config.sampling or self._base.sampling, config.flow_shift or self._base.shift)
        self._advice = {} if config.sampling else self._base.advice

    def save_event_adapter(self, folder: str | Path) -> None:
        """Write the adapter alone to a new folder, with the pipeline's sampling settings as they are now."""
        sampling, shift = self.sampling.replace(shift=self._chosen_shift()), scheduler_shift(self.scheduler)
        config = config_of(self._experts[0], self.base_name, flow_shift=shift, sampling=sampling)
        save_adapter(Path(folder).expanduser(), config, adapter_tensors(*self._experts))

    def unload_event_adapter(self) -> None:
        """Go back to the base model and its settings. Style LoRAs stay."""
        for model in self._experts:
            if getattr(model, "event_design", None) is not None:
                remove_lora(model)
                model.add_event_branch(None)
                model.event_design = None
        if self._base is not None:
            self.use_settings(self._base.sampling, self._base.shift)
            self._advice, self.flat, self.adapter_window, self._base = self._base.advice, self._base.flat, None, None

    def use_settings(self, sampling: Sampling, flow_shift: float) -> None:
        """A shift that the user has set on the scheduler stays."""
        self.sampling, self._advice = sampling.replace(**self._schedule), {}
        if self._chosen_shift() is None:
            self.scheduler = make_scheduler(self.scheduler, None, flow_shift)
            self._own_scheduler = self.scheduler, flow_shift

    @property
    def takes_given_frames(self) -> bool:
        """Whether its adapter has learned to go on from clean frames, and to lead into them."""
        design = getattr(self._experts[0], "event_design", None)
        return self.merged_given_frames if design is None else design.given_frames

    def _timeline_defaults(self) -> Sampling:
        """`self.sampling`, in the few steps of any distilled LoRA that is active."""
        return self.sampling.replace(**self._lora_schedule())

    def _lora_schedule(self, only_fused: bool = False) -> dict[str, Any]:
        for (part, name), schedule in self._lora_schedules.items():
            for layer in getattr(self, part).modules() if schedule else ():
                if name in getattr(layer, "scaling", ()):  # one of peft's layers
                    active = name in layer.active_adapters and not (only_fused or layer.disable_adapters)
                    if (active or name in layer.merged_adapters) and layer.scaling[name] >= LEAST_SCALE:
                        return schedule
                    break
        return self._fused_schedule

    @property
    def _experts(self) -> list[Any]:
        """The transformer, or Wan2.2's two."""
        return [model for model in (self.transformer, self.transformer_2) if model is not None]

    def _chosen_shift(self) -> float | None:
        """The scheduler's shift, if the user has set it. A scheduler of another class starts at 1 by itself."""
        (own, own_shift), shift = self._own_scheduler, scheduler_shift(self.scheduler)
        if type(self.scheduler) is not type(own):
            return None if shift in (1, own_shift) and own is not None else shift
        return None if self.scheduler is own and shift == own_shift else shift

    def _advised(self, settings: Sampling) -> set[str]:
        return {key for key, value in self._advice.items() if getattr(settings, key) == value}
