"""diffusers' Wan pipeline, which here takes timelines as well as prompts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor
from transformers import PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.errors import InputError
from mev_wan.models.adapter import LORA_NAME, load_adapter
from mev_wan.models.adapter_config import find_adapter
from mev_wan.models.folder import COMPONENTS, HUB_OPTIONS, ModelFolder, shift_key
from mev_wan.models.lora import merged_lora
from mev_wan.models.sampling import FILENAME, Sampling, SamplingFile, VideoGrid, frames_for, read_sampling
from mev_wan.models.shortcuts import Shortcuts
from mev_wan.models.wan_context import Prompt
from mev_wan.models.wan_text import TimelineEncoding
from mev_wan.models.wan_transformer import MEVWanTransformer3DModel
from mev_wan.models.window import TimeWindow
from mev_wan.stored import write_stored
from mev_wan.timeline import Timeline


@dataclass
class MEVWanPipelineOutput(WanPipelineOutput):
    method: dict[str, Any] | None = None  # which self-attention, preset and binding made the frames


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
        self.sampling = Sampling()
        self.base_frames = self.sampling.num_frames  # the length that the base was trained on
        self.adapter_window: int | None = None  # latent frames, if the adapter was trained with a window
        self.base_name = "this model"
        self.flat = False  # the baseline: a timeline becomes one prompt that lists its events

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> "MEVWanPipeline":
        """Load "nano", or any stock Wan repo or folder, with the sampling defaults that it carries."""
        hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
        folder = ModelFolder.find(pretrained_model_name_or_path, **hub_options)
        stored = read_sampling(folder.path)
        kwargs.setdefault("use_safetensors", True)
        path = folder.fetch([part for part in COMPONENTS if part not in kwargs])
        for part in {"transformer", "transformer_2"} - kwargs.keys():
            if (path / part).is_dir() and "event_preset" in folder.config(part):  # diffusers loads only its own classes
                dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))
                dtype = dtype.get(part, dtype.get("default")) if isinstance(dtype, dict) else dtype
                kwargs[part] = MEVWanTransformer3DModel.from_pretrained(path / part, dtype=dtype)
        pipe = super().from_pretrained(str(path), **kwargs)
        pipe.sampling, pipe.flat, pipe.base_name = stored.sampling, stored.flat, folder.name
        pipe.base_frames, pipe.adapter_window = stored.base_frames or stored.sampling.num_frames, stored.window
        return pipe

    @classmethod
    def from_pipe(cls, pipeline: WanPipeline, **kwargs: Any) -> "MEVWanPipeline":
        # diffusers would drop a transformer whose class is not exactly the one that `__init__` names.
        transformers = {part: getattr(pipeline, part, None) for part in ("transformer", "transformer_2")}
        pipe = super().from_pipe(pipeline, **transformers | kwargs)
        if isinstance(pipeline, MEVWanPipeline):
            pipe.sampling, pipe.flat, pipe.base_name = pipeline.sampling, pipeline.flat, pipeline.base_name
            pipe.base_frames, pipe.adapter_window = pipeline.base_frames, pipeline.adapter_window
        return pipe

    def load_lora_weights(self, *args: Any, **kwargs: Any) -> None:
        """As stock's, which activates the new LoRA alone, except that an event adapter's stays on with its branch."""
        had_events = LORA_NAME in self.get_active_adapters()
        super().load_lora_weights(*args, **kwargs)
        if had_events and LORA_NAME not in (active := self.get_active_adapters()):
            self.transformer.set_adapter([LORA_NAME, *active])

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        if getattr(self.transformer, "peft_config", None):  # peft renames the weights, and they would not load again
            raise InputError("merge the LoRA before saving the pipeline: pipe.fuse_lora(); pipe.unload_lora_weights()")
        trained = {"base_frames": self.base_frames, "window": self.adapter_window}
        stored = SamplingFile.model_validate({"sampling": self.sampling, "flat": self.flat} | trained)
        write_stored(Path(save_directory) / FILENAME, stored)
        for part in ("transformer", "transformer_2"):
            if getattr(self, part) is not None:  # the index may name only diffusers' own classes
                self.register_to_config(**{part: ("diffusers", "WanTransformer3DModel")})
        super().save_pretrained(save_directory, **kwargs)

    def load_event_adapter(self, adapter: str | Path, allow_other_base: bool = False) -> None:
        """Load an adapter's folder (or "nano"), in the place of any other, and take on its sampling settings."""
        folder, config = find_adapter(adapter)
        if self.transformer_2 is not None:
            raise InputError(f"{folder}: an adapter fits one transformer, and {self.base_name} has two")
        load_adapter(self.transformer, folder, config, self.base_name, allow_other_base)
        self.flat, self.adapter_window = config.design.event_preset == "flat", config.design.window
        self.use_settings(config.sampling, config.flow_shift)

    def use_settings(self, sampling: Sampling, flow_shift: float) -> None:
        self.sampling = sampling
        shift = {shift_key(type(self.scheduler).__name__): flow_shift}
        self.scheduler = type(self.scheduler).from_config(self.scheduler.config, **shift)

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
        num_videos_per_prompt: int = 1,
        max_sequence_length: int | None = None,
        self_attention: str = "auto",
        preset: str = "exact",
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """`WanPipeline`'s arguments, with `self.sampling` as their defaults. A timeline sets the video's length.

        Guidance's unconditional pass sees the negative prompt and no events. `self_attention` is "dense", "windowed",
        or "auto": windowed for a timeline past the trained length. The "fast" `preset` narrows the window and reuses
        steps.
        """
        prompts: list[Any] = [] if prompt is None else [prompt] if isinstance(prompt, str | Timeline) else list(prompt)
        timelines = [item for item in prompts if isinstance(item, Timeline)]
        if 0 < len(timelines) < len(prompts):
            raise InputError("a batch holds timelines or plain prompts, not both")
        if prompts and kwargs.get("prompt_embeds") is not None:
            raise InputError("give a prompt or prompt_embeds, not both")
        transformer = self.transformer_2 if self.transformer is None else self.transformer
        if not hasattr(transformer, "prepare"):
            raise InputError("this pipeline needs MEVWanTransformer3DModel.from_wan(transformer, event_preset=None)")
        grid = VideoGrid.from_configs({} if self.vae is None else self.vae.config, transformer.config)
        settings = self.sampling.replace(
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
        if timelines and self.flat:
            prompts, timelines = [timeline.flat_prompt() for timeline in timelines], []

        embeddings = kwargs.pop("prompt_embeds", None), kwargs.pop("negative_prompt_embeds", None)
        if prompts:
            embeddings = self._encode(prompts, negative_prompt, embeddings[1], num_videos_per_prompt, settings)
            negative_prompt, num_videos_per_prompt = None, 1  # both are in the embeddings now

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
        if callback is not None and timelines:
            asked = getattr(callback, "tensor_inputs", kwargs.get("callback_on_step_end_tensor_inputs", ["latents"]))
            kwargs["callback_on_step_end"] = _showing_plain_text(callback)
            kwargs["callback_on_step_end_tensor_inputs"] = [*asked, "prompt_embeds"]
        merge = callback is None and "scale" not in (kwargs.get("attention_kwargs") or {})
        with ExitStack() as stack:
            for model, own in self._stages(settings.num_inference_steps):
                if merge:
                    stack.enter_context(merged_lora(model, self._execution_device))
                stack.enter_context(shortcuts.reusing_steps(model, own, settings.num_inference_steps))
            kwargs |= {"negative_prompt": negative_prompt, "num_videos_per_prompt": num_videos_per_prompt}
            video = super().__call__(**settings.model_dump(exclude={"fps"}), **kwargs).frames
        branch = "adapter" if transformer.config.event_preset else "training-free"
        method = shortcuts.describe() | {"binding": branch if timelines else "flat"}
        return MEVWanPipelineOutput(video, method) if return_dict else (video,)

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
