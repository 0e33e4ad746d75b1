"""diffusers' Wan pipeline, which here takes timelines as well as prompts."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from diffusers.utils import get_adapter_name
from torch import Tensor
from transformers import PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.errors import InputError, located
from mev_wan.files.atomic import write_text
from mev_wan.models.adapters.lora import merged_lora, remove_lora
from mev_wan.models.adapters.settings import SHAPE_KEYS, AdapterConfig, find_adapter
from mev_wan.models.adapters.styles import find_style, fit_style, read_style
from mev_wan.models.adapters.weights import adapter_tensors, design_of, load_adapter, save_adapter
from mev_wan.models.folder import COMPONENTS, HUB_OPTIONS, ModelFolder
from mev_wan.models.sampling import (
    FILENAME,
    PUBLISHED_SHIFT,
    Sampler,
    Sampling,
    SamplingFile,
    VideoGrid,
    frames_for,
    makers_advice,
    timing_remarks,
)
from mev_wan.models.vocabulary import readable_advice
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.samplers import make_scheduler, scheduler_shift
from mev_wan.models.wan.shortcuts import Shortcuts
from mev_wan.models.wan.text import CutShort, TimelineEncoding
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.models.wan.vae import decode_in_pieces, decode_pixels, decode_within_memory
from mev_wan.models.window import TimeWindow
from mev_wan.timeline import Timeline

_SETTINGS = ("sampling", "flat", "base_name", "base_frames", "adapter_window", "_advice", "_own_scheduler", "_base")

logger = logging.getLogger(__name__)


@dataclass
class MEVWanPipelineOutput(WanPipelineOutput):
    method: dict[str, Any] | None = None  # which self-attention, preset and binding made the frames
    cut_short: list[list[CutShort]] | None = None  # for each prompt, if the encoder cut any text short


class _BaseSettings(NamedTuple):
    """What an adapter replaces, and unloading it brings back."""

    sampling: Sampling
    advice: dict[str, Any]
    flat: bool
    shift: float


class MEVWanPipeline(TimelineEncoding):
    """`pipe(timeline)` makes one video in which each event happens on time. A plain prompt gives stock's result."""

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

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> "MEVWanPipeline":
        """Load "nano", or any stock Wan repo or folder, with the sampling defaults that it carries."""
        hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
        folder = ModelFolder.find(pretrained_model_name_or_path, **hub_options)
        stored = folder.stored
        kwargs.setdefault("use_safetensors", True)
        path = folder.fetch([part for part in COMPONENTS if part not in kwargs])
        for part in {"transformer", "transformer_2"} - kwargs.keys():
            if (path / part).is_dir() and "event_preset" in folder.config(part):  # diffusers loads only its own classes
                dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))
                dtype = dtype.get(part, dtype.get("default")) if isinstance(dtype, dict) else dtype
                kwargs[part] = MEVWanTransformer3DModel.from_pretrained(path / part, dtype=dtype)
        pipe = super().from_pretrained(str(path), **kwargs)
        pipe._advice, pipe.flat, pipe.base_name = folder.advice, stored.flat, folder.name
        pipe._advice = readable_advice(pipe._advice, getattr(pipe.tokenizer, "backend_tokenizer", None))
        pipe.sampling = stored.sampling.replace(**pipe._advice)
        pipe.base_frames, pipe.adapter_window = stored.base_frames or stored.sampling.num_frames, stored.window
        pipe._own_scheduler = None if "scheduler" in kwargs else pipe.scheduler, folder.flow_shift
        return pipe

    @classmethod
    def from_pipe(cls, pipeline: WanPipeline, **kwargs: Any) -> "MEVWanPipeline":
        # diffusers would drop a transformer whose class is not exactly the one that `__init__` names.
        transformers = {part: getattr(pipeline, part, None) for part in ("transformer", "transformer_2")}
        pipe = super().from_pipe(pipeline, **transformers | kwargs)
        if isinstance(pipeline, MEVWanPipeline):
            for name in _SETTINGS:
                setattr(pipe, name, getattr(pipeline, name))
        return pipe

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """The event adapter is saved as part of the model."""
        if getattr(self.transformer, "peft_config", None):  # peft renames the weights, and they would not load again
            raise InputError("merge the LoRA before saving the pipeline: pipe.fuse_lora(); pipe.unload_lora_weights()")
        settings = self.sampling.replace(shift=self._chosen_shift())
        advised = self._advised(settings)  # left out, so that they go on applying to timelines alone
        stored = SamplingFile(
            sampling=settings, flat=self.flat, base_frames=self.base_frames, window=self.adapter_window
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
        model = self.transformer_2 if load_into_transformer_2 else self.transformer
        if model is None:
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

    def load_event_adapter(self, adapter: str | Path, allow_other_base: bool = False, **hub_options: Any) -> None:
        """Load a folder, a Hub repo or "nano", in the place of any other adapter, and take on its sampling settings."""
        folder, config = find_adapter(adapter, **hub_options)
        load_adapter(self._experts, folder, config, self.base_name, allow_other_base)
        self._base = self._base or _BaseSettings(self.sampling, self._advice, self.flat, self._own_scheduler[1])
        self.flat, self.adapter_window = config.design.event_preset == "flat", config.design.window
        self.use_settings(config.sampling or self._base.sampling, config.flow_shift or self._base.shift)
        self._advice = {} if config.sampling else self._base.advice

    def save_event_adapter(self, folder: str | Path) -> None:
        """Write the adapter alone to a new folder, with the pipeline's sampling settings as they are now."""
        first = self._experts[0]
        config = AdapterConfig(
            base=self.base_name,
            base_shape={key: first.config[key] for key in SHAPE_KEYS},
            design=design_of(first),
            trained_on=first.event_trained_on,
            flow_shift=scheduler_shift(self.scheduler),
            sampling=self.sampling.replace(shift=self._chosen_shift()),
        )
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
        self.sampling, self._advice = sampling, {}
        if self._chosen_shift() is None:
            self.scheduler = make_scheduler(self.scheduler, None, flow_shift)
            self._own_scheduler = self.scheduler, flow_shift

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

    def __call__(
        self,
        prompt: Timeline | str | Sequence[Timeline | str] | None = None,
        negative_prompt: str | list[str] | None = None,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        *,
        guidance_scale_2: float | None = None,
        shift: float | None = None,
        sampler: Sampler | None = None,
        num_videos_per_prompt: int = 1,
        max_sequence_length: int | None = None,
        self_attention: str = "auto",
        preset: str = "exact",
        labels: Sequence[str] | None = None,
        output_type: str | None = "np",
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """`WanPipeline`'s arguments, with `self.sampling` as their defaults. A timeline sets the video's length.

        Guidance's unconditional pass sees the negative prompt and no events. `self_attention` is "dense", "windowed",
        or "auto": windowed for a timeline past the trained length. The "fast" `preset` narrows the window and reuses
        steps. `labels` name the prompts in messages.
        """
        prompts: list[Any] = [] if prompt is None else [prompt] if isinstance(prompt, str | Timeline) else list(prompt)
        timelines = [item for item in prompts if isinstance(item, Timeline)]
        if 0 < len(timelines) < len(prompts):
            raise InputError("a batch holds timelines or plain prompts, not both")
        if prompts and kwargs.get("prompt_embeds") is not None:
            raise InputError("give a prompt or prompt_embeds, not both")
        transformer = self._experts[0]
        if not hasattr(transformer, "prepare"):
            raise InputError("this pipeline needs MEVWanTransformer3DModel.from_wan(transformer, event_preset=None)")
        grid = VideoGrid.from_configs({} if self.vae is None else self.vae.config, transformer.config)
        if negative_prompt is not None and kwargs.get("negative_prompt_embeds") is not None:
            raise InputError("give negative_prompt or negative_prompt_embeds, not both")
        defaults = self.sampling
        if not timelines:  # stock's call, without the makers' advice
            defaults = Sampling(**defaults.model_dump(exclude=self._advised(defaults)))
        settings = defaults.replace(
            shift=self._chosen_shift() if shift is None else shift,
            sampler=sampler,
            guidance_scale_2=guidance_scale_2,
            height=height,
            width=width,
            num_frames=frames_for(timelines, self.sampling.fps, grid, num_frames) if timelines else num_frames,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            max_sequence_length=max_sequence_length,
        )
        grid.check(settings)
        # A plain prompt is stock's call at any length, unless a window is asked for.
        as_stock = not (timelines or self.adapter_window) and (self_attention, preset) == ("auto", "exact")
        trained = self.adapter_window or grid.latent_frames(max(self.base_frames, self.sampling.num_frames))
        frames = grid.latent_frames(settings.num_frames)
        shortcuts = Shortcuts.choose("dense" if as_stock else self_attention, preset, frames, trained)

        labels = labels or [f"prompt {number}" for number in range(1, len(prompts) + 1)]
        for label, timeline in zip(labels, [] if self.flat else timelines, strict=False):
            for remark in timing_remarks(timeline, settings, grid.frame_stride):
                logger.warning("%s: %s", label, remark)
        embeddings = [kwargs.pop("prompt_embeds", None), kwargs.pop("negative_prompt_embeds", None)]
        cut: list[list[CutShort]] = []
        if negative_prompt is None and embeddings[1] is None:
            negative_prompt = settings.negative_prompt
        if prompts:
            *embeddings, cut = self._encode(
                prompts, negative_prompt or "", embeddings[1], num_videos_per_prompt, settings
            )
            negative_prompt, num_videos_per_prompt = None, 1  # both are in the embeddings now
            for label, texts in zip(labels, cut, strict=True):
                for text in texts:
                    logger.warning("%s: %s", label, text)
        timed = bool(timelines) and not self.flat

        if shortcuts.window is not None:
            timing = embeddings[0][1:3] if isinstance(embeddings[0], Prompt) else (None, None)
            window = TimeWindow.anchored(shortcuts.window, *timing)
            kwargs["attention_kwargs"] = {"window": window} | (kwargs.get("attention_kwargs") or {})

        # A callback may change the text or a LoRA between steps, so with one, nothing is kept or merged.
        callback = kwargs.get("callback_on_step_end")
        for name, given in zip(("prompt_embeds", "negative_prompt_embeds"), embeddings, strict=True):
            if callback is None and given is not None:
                given = transformer.prepare(*given[:3]) if isinstance(given, Prompt) else transformer.prepare(given)
            kwargs[name] = given
        if callback is not None and timed:
            asked = getattr(callback, "tensor_inputs", kwargs.get("callback_on_step_end_tensor_inputs", ["latents"]))
            kwargs["callback_on_step_end"] = _showing_plain_text(callback)
            kwargs["callback_on_step_end_tensor_inputs"] = [*asked, "prompt_embeds"]
        merge = callback is None and "scale" not in (kwargs.get("attention_kwargs") or {})
        with ExitStack() as stack:
            stack.enter_context(self._sampling_with(settings))
            for model, own in self._stages(settings.num_inference_steps):
                if merge:
                    stack.enter_context(merged_lora(model, self._execution_device))
                stack.enter_context(shortcuts.reusing_steps(model, own, settings.num_inference_steps))
            kwargs |= {"negative_prompt": negative_prompt, "num_videos_per_prompt": num_videos_per_prompt}
            video = super().__call__(**settings.stock_options, output_type="latent", **kwargs).frames
        if output_type != "latent":
            pixels = decode_within_memory(self.vae, lambda vae: decode_pixels(vae, video))
            video = self.video_processor.postprocess_video(pixels, output_type=output_type)
            self.maybe_free_model_hooks()
        branch = "adapter" if transformer.config.event_preset else "training-free"
        method = shortcuts.describe() | {"binding": branch if timed else "flat"}
        return MEVWanPipelineOutput(video, method, cut if any(cut) else None) if return_dict else (video,)

    def stream(self, prompt: Timeline | str, **options: Any) -> Iterator[np.ndarray]:
        """One video as uint8 [t,H,W,3] pieces, decoded as they are read, in memory that does not grow with them."""
        latents = self(prompt, output_type="latent", **options).frames
        yield from (piece[0] for piece in decode_in_pieces(self.vae, latents))
        self.maybe_free_model_hooks()

    @contextmanager
    def _sampling_with(self, settings: Sampling) -> Iterator[None]:
        """Stock's loop reads `self.scheduler`, so this call's own stands there while it runs."""
        kept = self.scheduler
        self.scheduler = make_scheduler(kept, settings.sampler, settings.shift)
        try:
            yield
        finally:
            self.scheduler = kept

    def _stages(self, steps: int) -> list[tuple[Any, range]]:
        """Each transformer with its steps. Wan2.2's second takes the timesteps below the boundary."""
        switch = steps
        if (ratio := self.config.boundary_ratio) is not None:
            self.scheduler.set_timesteps(steps)
            switch = int((self.scheduler.timesteps >= ratio * self.scheduler.config.num_train_timesteps).sum())
        stages = (self.transformer, range(switch)), (self.transformer_2, range(switch, steps))
        return [(model, own) for model, own in stages if model is not None and own]


def _showing_plain_text(callback: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """A step callback reads and replaces `prompt_embeds` as a tensor, as with stock; the events stay."""

    def wrapped(pipe: MEVWanPipeline, step: int, timestep: Tensor, tensors: dict[str, Any]) -> dict[str, Any]:
        timed = tensors.pop("prompt_embeds")
        changes = callback(pipe, step, timestep, tensors | {"prompt_embeds": timed.text})
        return changes | {"prompt_embeds": timed._replace(text=changes.get("prompt_embeds", timed.text))}

    return wrapped
