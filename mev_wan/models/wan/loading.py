"""The pipeline's weights: loading and saving the model, its event adapter and style LoRAs."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from diffusers.utils import get_adapter_name
from torch import Tensor
from transformers import ImageProcessingMixin, PreTrainedModel, PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.errors import InputError, located
from mev_wan.files.atomic import write_text
from mev_wan.models.adapters.lora import remove_lora
from mev_wan.models.adapters.settings import StyleLora, find_adapter
from mev_wan.models.adapters.styles import find_style, fit_style, read_style
from mev_wan.models.adapters.weights import adapter_of, adapter_tensors, config_of, load_adapter, save_adapter
from mev_wan.models.folder import COMPONENTS, EXPERTS, HUB_OPTIONS, ModelFolder
from mev_wan.models.samplers import scheduler_shift, with_shift
from mev_wan.models.sampling import FILENAME, PUBLISHED_SHIFT, Sampling, SamplingFile
from mev_wan.models.settings import LEARNED, ModelInfo
from mev_wan.models.wan.checkpoint_keys import is_diffusers_layout
from mev_wan.models.wan.text import TimelineEncoding
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel


class WanLoading(TimelineEncoding):
    model_cpu_offload_seq = "text_encoder->image_encoder->transformer->transformer_2->vae"
    _optional_components: ClassVar = [*EXPERTS, "image_encoder", "image_processor"]
    scheduler: SchedulerMixin
    folder: ModelFolder | None = None  # where it was loaded from, unless the user has supplied some of its parts
    _model: ModelInfo  # without the adapter and the LoRAs, which the transformers know of
    _unchosen_shift: float  # if the scheduler has any other shift, the user chose it, and it overrides the defaults

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_encoder: UMT5EncoderModel,
        vae: AutoencoderKLWan,
        scheduler: SchedulerMixin,
        transformer: WanTransformer3DModel | WanVACETransformer3DModel | None = None,
        transformer_2: WanTransformer3DModel | WanVACETransformer3DModel | None = None,
        boundary_ratio: float | None = None,
        expand_timesteps: bool = False,
        image_processor: ImageProcessingMixin | None = None,  # Wan2.1's image models also read the picture through CLIP
        image_encoder: PreTrainedModel | None = None,
    ) -> None:
        # No event branch until an adapter brings one: untrained, it would cost memory and ignore the events.
        first, second = (
            MEVWanTransformer3DModel.from_wan(model, event_preset=None)
            if type(model) in (WanTransformer3DModel, WanVACETransformer3DModel)
            else model
            for model in (transformer, transformer_2)
        )
        super().__init__(tokenizer, text_encoder, vae, scheduler, first, second, boundary_ratio, expand_timesteps)
        self.register_modules(image_processor=image_processor, image_encoder=image_encoder)
        configs = self.config, self.experts[0].config if self.experts else {}, vae.config if vae else {}
        info = ModelInfo.of("this model", configs, scheduler_shift(scheduler))
        self._model = info.within_vocabulary(getattr(tokenizer, "backend_tokenizer", None))
        self._unchosen_shift = PUBLISHED_SHIFT

    def __setattr__(self, name: str, value: Any) -> None:
        """A new scheduler's shift is the user's choice, unless it is of another class and only inherited the shift."""
        replaced = name == "scheduler" and "_model" in vars(self)
        if replaced and (type(value) is type(self.scheduler) or scheduler_shift(value) != self._unchosen_shift):
            self._unchosen_shift, self.folder = 1.0, None  # 1 is what a scheduler has when it is given none
        super().__setattr__(name, value)

    @property
    def components(self) -> dict[str, Any]:
        """Without the image parts where it has none, so that `WanPipeline(**pipe.components)` works."""
        parts = super().components.items()
        return {name: part for name, part in parts if part is not None or not name.startswith("image_")}

    @property
    def experts(self) -> list[Any]:
        """The transformer, or Wan2.2's two."""
        return [model for part in EXPERTS if (model := getattr(self, part)) is not None]

    @property
    def info(self) -> ModelInfo:
        """What the weights that are loaded now say about sampling."""
        shift = scheduler_shift(self.scheduler)
        styles = [style for model in self.experts for style in (*model.fused_styles, *model.style_loras.values())]
        return replace(
            self._model,
            index=self.config,
            sparse_attention=next(filter(None, (model.config.get("sparse_attention") for model in self.experts)), None),
            adapter=next(map(adapter_of, self.experts), None),
            loras=[style.file.model_copy(update={"scale": style.applied}) for style in styles if style.applied],
            chosen=dict(self._model.chosen) | ({} if shift == self._unchosen_shift else {"shift": shift}),
        )

    @property
    def sampling(self) -> Sampling:
        """The defaults of a call with a timeline. Assign a changed copy to change them."""
        return self.info.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        usual = replace(self.info, chosen={}).sampling
        self._model = replace(self._model, chosen={k: v for k, v in sampling if v != getattr(usual, k)})

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path | ModelFolder, devices: Any = (), **kwargs: Any
    ) -> Self:
        """Load "nano", or any Wan repo or folder in diffusers' layout, with the sampling defaults that it carries.

        `transformer` and `transformer_2` may be the paths of checkpoints in one safetensors or GGUF file. `devices`
        maps either of them, or "text_encoder", to the device that its weights go straight to.
        """
        folder, hub_options = pretrained_model_name_or_path, {k: kwargs.pop(k) for k in HUB_OPTIONS if k in kwargs}
        if not isinstance(folder, ModelFolder):
            files = {part: kwargs.pop(part) for part in EXPERTS if isinstance(kwargs.get(part), str | Path)}
            folder = ModelFolder.find(folder, **hub_options).with_files(**files)
        info, supplied = folder.info, kwargs.keys() & {*COMPONENTS, "scheduler", "boundary_ratio"}
        kwargs.setdefault("use_safetensors", True)
        path = folder.fetch([part for part in COMPONENTS if part not in supplied])
        devices, dtypes = dict(devices), kwargs.get("dtype", kwargs.get("torch_dtype"))
        for part in {"text_encoder", *EXPERTS} - supplied:
            dtype = dtypes.get(part, dtypes.get("default")) if isinstance(dtypes, dict) else dtypes
            if model := _load_part(folder, part, dtype=dtype or torch.float32, device_map=devices.get(part)):
                kwargs[part] = model
        pipe = super().from_pretrained(str(path), **kwargs)
        pipe._model = info.within_vocabulary(getattr(pipe.tokenizer, "backend_tokenizer", None))
        pipe._unchosen_shift = 1.0 if "scheduler" in supplied else info.scheduler_shift
        pipe.folder = None if supplied else folder
        if folder.merged_lora is not None and pipe.transformer is not None:
            pipe.load_lora_weights(folder.merged_lora)
            pipe.fuse_lora()
            pipe.unload_lora_weights()
            pipe.transformer.fused_styles.clear()  # it is part of this model
        return pipe

    @classmethod
    def from_pipe(cls, pipeline: WanPipeline, **kwargs: Any) -> Self:
        # diffusers would drop a transformer whose class is not exactly the one that `__init__` names.
        transformers = {part: getattr(pipeline, part, None) for part in EXPERTS}
        pipe = super().from_pipe(pipeline, **transformers | kwargs)
        if isinstance(pipeline, WanLoading):
            pipe._model, pipe._unchosen_shift = pipeline._model, pipeline._unchosen_shift
        return pipe

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """The event adapter is saved as part of the model."""
        if any(getattr(model, "peft_config", None) for model in self.experts):  # peft's names would not load again
            raise InputError("merge the LoRA before saving the pipeline: pipe.fuse_lora(); pipe.unload_lora_weights()")
        info, folder = self.info, Path(save_directory)
        learned = info.learned.model_dump(include={"flat", *LEARNED})
        stored = SamplingFile(sampling=info.defaults, base_frames=info.stored.trained_length, **learned)
        # Recommended values are left out, so that they go on applying to timelines alone.
        recommended = {key for key, value in info.recommended.items() if getattr(info.defaults, key) == value}
        left_out = {"sampling": recommended if "guidance_scale" in recommended else set()}
        write_text(folder / FILENAME, stored.model_dump_json(indent=1, exclude=left_out) + "\n")
        for part in EXPERTS:
            if getattr(self, part) is not None:  # the index may name only diffusers' own classes
                self.register_to_config(**{part: ("diffusers", "WanTransformer3DModel")})
        super().save_pretrained(folder, **kwargs)
        with_shift(self.scheduler, info.shift).save_pretrained(folder / "scheduler")

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | Path | dict[str, Tensor],
        adapter_name: str | None = None,
        hotswap: bool = False,
        load_into_transformer_2: bool = False,
        **kwargs: Any,
    ) -> None:
        """As in diffusers, but it reads more layouts, and applies every tensor or refuses the file."""
        if (model := getattr(self, EXPERTS[load_into_transformer_2])) is None:
            raise InputError(f"{self._model.name} has no second transformer")
        source = pretrained_model_name_or_path_or_dict
        path = None if isinstance(source, dict) else find_style(source, **kwargs)
        tensors, settings = (source, {}) if isinstance(source, dict) else read_style(path)  # type: ignore[arg-type]
        name = adapter_name or get_adapter_name(model)
        with located(path or "the LoRA"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # of an earlier style
            style = fit_style(model, tensors, settings)
            model.unfuse_qkv_projections()  # a fused copy would miss the LoRA
            self.load_lora_into_transformer(style.factors, model, name, self, hotswap=hotswap)
            file = StyleLora(path=str(path or ""), low_noise=load_into_transformer_2)
            model.add_style(name, file.found() if path else file, style.offsets)

    def load_event_adapter(self, adapter: str | Path, allow_other_base: bool = False, **hub_options: Any) -> None:
        """Load a folder, a Hub repo or "nano", in the place of any other adapter, and take on its sampling settings."""
        folder, config = find_adapter(adapter, **hub_options)
        load_adapter(self.experts, folder, config, self._model.name, allow_other_base or self._model.is_distilled)
        if config.sampling is not None:
            self._model = replace(self._model, chosen={})

    def save_event_adapter(self, folder: str | Path) -> None:
        """Write the adapter alone to a new folder, with the pipeline's sampling settings as they are now."""
        info = self.info
        config = config_of(self.experts[0], info.name, flow_shift=info.shift, sampling=info.sampling)
        save_adapter(Path(folder).expanduser(), config, adapter_tensors(*self.experts))

    def unload_event_adapter(self) -> None:
        """Go back to the base model and its settings. Style LoRAs stay."""
        for model in self.experts:
            remove_lora(model)
            model.add_event_branch(None)


def _load_part(folder: ModelFolder, part: str, **options: Any) -> Any:
    """None for a part that is left to diffusers' pipeline loader, which takes only its own classes and one device."""
    path, ours = folder.path / part, MEVWanTransformer3DModel
    if file := folder.files.get(part):
        return ours.from_single_file(file, config=str(folder.path), subfolder=part, **options)
    if not path.is_dir():
        return None
    if part == "text_encoder":
        wanted = options["device_map"] and "UMT5EncoderModel" in folder.config("")[part]
        options["use_kernels"] = False  # on a GPU, transformers would look for kernels on the Hub
        return UMT5EncoderModel.from_pretrained(path, use_safetensors=True, **options) if wanted else None
    if "event_preset" not in folder.config(part):
        wanted = options["device_map"] or not is_diffusers_layout(path)
        return ours.from_pretrained(path, event_preset=None, **options) if wanted else None
    if merged := adapter_of(model := ours.from_pretrained(path, **options)):
        merged.design = merged.design.model_copy(update=folder.info.stored.model_dump(include=LEARNED))
    return model
