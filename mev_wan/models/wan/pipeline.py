"""diffusers' Wan pipeline, which here takes timelines as well as prompts."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor
from transformers import ImageProcessingMixin, PreTrainedModel, PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError
from mev_wan.models.adapters.lora import merged_lora
from mev_wan.models.given import Given, Splice
from mev_wan.models.sampling import Sampling, VideoGrid, frames_for, is_image_model, timing_remarks
from mev_wan.models.vae import Decoder, choose_decoder, to_frames, to_pixels
from mev_wan.models.wan.conditioning import FrameConditioning
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.loading import WanLoading
from mev_wan.models.wan.samplers import FewStepScheduler, scheduler_for
from mev_wan.models.wan.shortcuts import Shortcuts
from mev_wan.models.wan.text import CutShort
from mev_wan.models.window import TimeWindow
from mev_wan.timeline import Timeline, latent_frame_times

logger = logging.getLogger(__name__)


@dataclass
class MEVWanPipelineOutput(WanPipelineOutput):
    method: dict[str, Any] | None = None  # which self-attention, preset and binding made the frames
    cut_short: list[list[CutShort]] | None = None  # for each prompt, if the encoder cut any text short
    splice: Splice | None = None  # with a given video: which frames are new, and which the latents hold

    def pieces(self, decoder: Decoder) -> list[Iterator[np.ndarray]]:
        """Each video of an output of latents, as uint8 [t,H,W,3] pieces. A single one is decoded as it is read."""
        pieces = map(to_frames, decoder.pieces(self.frames))
        videos: list[Iterator[np.ndarray]] = [(piece[0] for piece in pieces)]
        if len(self.frames) > 1:
            videos = [iter([video]) for video in np.concatenate(list(pieces), 1)]
        return videos if self.splice is None else [self.splice.whole_take(video) for video in videos]


class MEVWanPipeline(WanLoading):
    """`pipe(timeline)` makes one video in which each event happens on time. A plain prompt gives stock's result."""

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
        sampler: str | None = None,
        timesteps: Sequence[float] | None = None,
        sampling: Sampling | None = None,
        image: Any = None,
        last_image: Any = None,
        video: Any = None,
        redo: int | tuple[float, float] | None = None,
        num_videos_per_prompt: int = 1,
        max_sequence_length: int | None = None,
        self_attention: str = "auto",
        preset: str = "exact",
        labels: Sequence[str] | None = None,
        output_type: str | None = "np",
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """`WanPipeline`'s arguments, with `sampling` or else `self.sampling` as their defaults.

        A timeline sets the video's length. It starts from `image` or goes on from `video`; with `redo`, only that span
        of the video is made again. Guidance's unconditional pass sees the negative prompt and no events.
        `self_attention` is "dense", "windowed", or "auto": windowed for a timeline past the trained length. The "fast"
        `preset` narrows the window and reuses steps. `labels` name the prompts in messages.
        """
        prompts: list[Any] = [] if prompt is None else [prompt] if isinstance(prompt, str | Timeline) else list(prompt)
        timelines = [item for item in prompts if isinstance(item, Timeline)]
        transformer, given = self._experts[0], Given(image, last_image, video, redo)
        self._check_call(prompts, timelines, negative_prompt, given, kwargs)
        grid = VideoGrid.from_configs({} if self.vae is None else self.vae.config, transformer.config)
        # A plain prompt is stock's call, without the makers' advice.
        plain = Sampling(**self.sampling.model_dump(exclude=self._advised(self.sampling)))
        defaults = sampling or (self._timeline_defaults() if timelines else plain)
        settings = defaults.replace(
            shift=shift if shift is not None or (sampling and sampling.shift) else self._chosen_shift(),
            sampler=sampler,
            timesteps=None if timesteps is None else list(timesteps),
            guidance_scale_2=guidance_scale_2,
            height=height,
            width=width,
            num_frames=frames_for(timelines, defaults.fps, grid, num_frames) if timelines else num_frames,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            max_sequence_length=max_sequence_length,
        )
        two_experts = self.config.boundary_ratio is not None
        settings.refuse_unused({"shift": shift, "guidance_scale_2": guidance_scale_2}, two_experts)
        if not two_experts:  # a record or an adapter may bring a second expert's guidance, which stock refuses
            settings = settings.replace(guidance_scale=settings.guidance_scale)
        grid.check(settings, any_length=video is not None)
        trained = self.adapter_window or grid.latent_frames(max(self.base_frames, self.sampling.num_frames))
        splice = None
        if video is not None:
            splice = Splice.plan(given, next(iter(timelines), None), settings, grid.frame_stride, trained)
        denoised = settings if splice is None else settings.replace(num_frames=len(splice.excerpt))
        grid.check(denoised)
        # A plain prompt is stock's call at any length, unless a window is asked for.
        as_stock = not (timelines or self.adapter_window) and (self_attention, preset) == ("auto", "exact")
        frames = grid.latent_frames(denoised.num_frames)
        shortcuts = Shortcuts.choose("dense" if as_stock else self_attention, preset, frames, trained)
        size = settings.height, settings.width
        pictures = [read_picture(picture, size) for picture in (image, last_image) if picture is not None]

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
        if splice is not None and isinstance(timed := embeddings[0], Prompt):
            seconds = latent_frame_times(denoised.num_frames, settings.fps, grid.frame_stride)
            times = torch.tensor(seconds + splice.excerpt.start / settings.fps).to(timed.text.device, torch.float32)
            embeddings[0] = timed._replace(frame_times=times.expand(len(timed.text), -1))

        kwargs |= {"negative_prompt": negative_prompt, "num_videos_per_prompt": num_videos_per_prompt}
        conditioning = self._conditioning(pictures, splice, denoised.num_frames, frames)
        latents = self._denoise(embeddings, denoised, shortcuts, conditioning, kwargs)
        branch = "adapter" if transformer.config.event_preset else "training-free"
        method = shortcuts.describe() | {"binding": branch if timelines and not self.flat else "flat"}
        output = MEVWanPipelineOutput(latents, method, cut if any(cut) else None, splice)
        if output_type != "latent":
            pixels = _pixels(choose_decoder(self.vae), output)
            output.frames = self.video_processor.postprocess_video(pixels, output_type=output_type)
            self.maybe_free_model_hooks()
        return output if return_dict else (output.frames,)

    def stream(self, prompt: Timeline | str, **options: Any) -> Iterator[np.ndarray]:
        """One video as uint8 [t,H,W,3] pieces, decoded as they are read, in memory that does not grow with them."""
        yield from self(prompt, output_type="latent", **options).pieces(choose_decoder(self.vae))[0]
        self.maybe_free_model_hooks()

    def prepare_latents(self, batch_size: int, num_channels_latents: int, *args: Any, **kwargs: Any) -> Tensor:
        """An image model's extra input channels are no noise. A schedule that starts below 1000 has less of it."""
        noise = super().prepare_latents(batch_size, self._experts[0].config.out_channels, *args, **kwargs)
        return noise * self.scheduler.sigmas[0].item() if isinstance(self.scheduler, FewStepScheduler) else noise

    @classmethod
    def _class_for(cls, transformer_config: dict[str, Any]) -> Any:
        return MEVWanImagePipeline if cls is MEVWanPipeline and transformer_config.get("image_dim") else cls

    def _check_call(
        self, prompts: list[Any], timelines: list[Timeline], negative: Any, given: Given, kwargs: dict[str, Any]
    ) -> None:
        if 0 < len(timelines) < len(prompts):
            raise InputError("a batch holds timelines or plain prompts, not both")
        if prompts and kwargs.get("prompt_embeds") is not None:
            raise InputError("give a prompt or prompt_embeds, not both")
        if negative is not None and kwargs.get("negative_prompt_embeds") is not None:
            raise InputError("give negative_prompt or negative_prompt_embeds, not both")
        if not hasattr(self._experts[0], "prepare"):
            raise InputError("this pipeline needs MEVWanTransformer3DModel.from_wan(transformer, event_preset=None)")
        if isinstance(given.redo, int) and len(timelines) > 1:
            raise InputError("with several timelines, give redo in seconds")
        given.check(self.base_name, self.config, self._experts[0].config, self.takes_given_frames)

    @torch.no_grad()
    def _conditioning(
        self, pictures: list[np.ndarray], splice: Splice | None, num_frames: int, latent_frames: int
    ) -> FrameConditioning | None:
        if splice is not None:
            return FrameConditioning.of_splice(self.vae, splice)
        if is_image_model(self._experts[0].config):
            return FrameConditioning.of_channels(self.vae, pictures, num_frames)
        if pictures:
            return FrameConditioning.of_frames(self.vae, pictures[0][None], range(1, latent_frames), latent_frames)
        return FrameConditioning() if self.config.expand_timesteps else None

    def _denoise(
        self,
        embeddings: list[Any],
        settings: Sampling,
        shortcuts: Shortcuts,
        conditioning: FrameConditioning | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        """Stock's loop, with this call's text, scheduler, window and given frames in place."""
        timed = isinstance(embeddings[0], Prompt)
        if shortcuts.window is not None:
            window = TimeWindow.anchored(shortcuts.window, *(embeddings[0][1:3] if timed else (None, None)))
            kwargs["attention_kwargs"] = {"window": window} | (kwargs.get("attention_kwargs") or {})

        # A callback may change the text or a LoRA between steps, so with one, nothing is kept or merged.
        callback, prepare = kwargs.get("callback_on_step_end"), self._experts[0].prepare
        for name, text in zip(("prompt_embeds", "negative_prompt_embeds"), embeddings, strict=True):
            if callback is None and text is not None:
                text = prepare(*text[:3]) if isinstance(text, Prompt) else prepare(text)
            kwargs[name] = text
        if callback is not None and timed:
            asked = getattr(callback, "tensor_inputs", kwargs.get("callback_on_step_end_tensor_inputs", ["latents"]))
            kwargs["callback_on_step_end"] = _showing_plain_text(callback)
            kwargs["callback_on_step_end_tensor_inputs"] = [*asked, "prompt_embeds"]
        merge = callback is None and "scale" not in (kwargs.get("attention_kwargs") or {})
        with ExitStack() as stack:
            stack.enter_context(self._sampling_with(settings, kwargs.get("generator")))
            for model, own in self._stages(settings.num_inference_steps):
                if merge:
                    stack.enter_context(merged_lora(model, self._execution_device))
                if conditioning is not None:
                    stack.enter_context(model.register_forward_pre_hook(conditioning, with_kwargs=True))
                stack.enter_context(shortcuts.reusing_steps(model, own, settings.num_inference_steps))
            latents = super().__call__(**settings.stock_options, output_type="latent", **kwargs).frames
        return latents if conditioning is None else conditioning.hold(latents)

    @contextmanager
    def _sampling_with(self, settings: Sampling, generator: Any) -> Iterator[None]:
        """Stock's loop reads `self.scheduler`, so this call's own stands there while it runs."""
        kept = self.scheduler
        self.scheduler = scheduler_for(kept, settings, generator)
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


class MEVWanImagePipeline(MEVWanPipeline):
    """For Wan2.1's image models, which also read the picture through CLIP. `MEVWanPipeline`'s loaders choose it."""

    model_cpu_offload_seq = "text_encoder->image_encoder->transformer->transformer_2->vae"
    _optional_components: ClassVar = ["transformer_2"]

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_encoder: UMT5EncoderModel,
        vae: AutoencoderKLWan,
        scheduler: SchedulerMixin,
        image_processor: ImageProcessingMixin,
        image_encoder: PreTrainedModel,
        transformer: WanTransformer3DModel,
        transformer_2: WanTransformer3DModel | None = None,
        boundary_ratio: float | None = None,
        expand_timesteps: bool = False,
    ) -> None:
        models = transformer, transformer_2
        super().__init__(tokenizer, text_encoder, vae, scheduler, *models, boundary_ratio, expand_timesteps)
        self.register_modules(image_processor=image_processor, image_encoder=image_encoder)

    @torch.no_grad()
    def _conditioning(
        self, pictures: list[np.ndarray], splice: Splice | None, num_frames: int, latent_frames: int
    ) -> FrameConditioning:
        pixels = self.image_processor(images=pictures, return_tensors="pt").to(self._execution_device)
        embeds = self.image_encoder(**pixels, output_hidden_states=True).hidden_states[-2]
        return FrameConditioning.of_channels(self.vae, pictures, num_frames)._replace(image_embeds=embeds)


def _pixels(decoder: Decoder, output: MEVWanPipelineOutput) -> Tensor:
    if output.splice is None:
        return torch.cat(list(decoder.pieces(output.frames)), 2)
    return to_pixels(np.stack([np.concatenate(list(video)) for video in output.pieces(decoder)]))


def _showing_plain_text(callback: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """A step callback reads and replaces `prompt_embeds` as a tensor, as with stock; the events stay."""

    def wrapped(pipe: MEVWanPipeline, step: int, timestep: Tensor, tensors: dict[str, Any]) -> dict[str, Any]:
        timed = tensors.pop("prompt_embeds")
        changes = callback(pipe, step, timestep, tensors | {"prompt_embeds": timed.text})
        return changes | {"prompt_embeds": timed._replace(text=changes.get("prompt_embeds", timed.text))}

    return wrapped
