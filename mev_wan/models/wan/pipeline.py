"""diffusers' Wan pipeline, which here takes timelines as well as prompts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor
from transformers import ImageProcessingMixin, PreTrainedModel, PreTrainedTokenizerBase, UMT5EncoderModel

from mev_wan.errors import InputError
from mev_wan.models.given import Given
from mev_wan.models.request import plan_request
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import Method
from mev_wan.models.wan.denoising import LoopOptions
from mev_wan.models.wan.loading import WanLoading
from mev_wan.models.wan.text import CutShort, TextOptions
from mev_wan.models.wan.videos import Videos
from mev_wan.options import check_options, options_of
from mev_wan.timeline import Timeline

_OPTIONS = {**Sampling.model_fields, **options_of(Method, Given)}

logger = logging.getLogger(__name__)


@dataclass
class MEVWanPipelineOutput(WanPipelineOutput):
    method: dict[str, Any] | None = None  # which self-attention, preset and binding made the frames
    cut_short: list[list[CutShort]] | None = None  # for each prompt, if the encoder cut any text short


class MEVWanPipeline(WanLoading):
    """`pipe(timeline)` makes one video in which each event happens on time. A plain prompt gives diffusers' result.

    Threads may share a pipeline: they take turns, and each gets its own video.
    """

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
        output_type: str | None = "np",
        return_dict: bool = True,
        **options: Any,
    ) -> Any:
        """`WanPipeline`'s arguments, with `self.sampling` as their defaults. A timeline sets the video's length.

        The other keywords are as in `mev_wan.generate`: `shift`, `sampler`, `timesteps`; `self_attention`, `preset`,
        `flat`, `vae_tiling`; `image`, `last_image`, `video`, `redo`. Guidance's unconditional pass sees no events.
        """
        options |= {"negative_prompt": negative_prompt, "height": height, "width": width, "num_frames": num_frames}
        options |= {"num_inference_steps": num_inference_steps, "guidance_scale": guidance_scale}
        with self._videos(prompt, options) as videos:
            if output_type == "latent":
                frames = videos.latents()
            else:
                frames = self.video_processor.postprocess_video(videos.pixels(), output_type=output_type)
        output = MEVWanPipelineOutput(frames, videos.method, videos.cut_short if any(videos.cut_short) else None)
        return output if return_dict else (frames,)

    def stream(self, prompt: Timeline | str, **options: Any) -> Iterator[np.ndarray]:
        """One video as uint8 [t,H,W,3] pieces, made as they are read, in memory that does not grow with them."""
        with self._videos(prompt, options) as videos:
            yield from videos.each()[0]

    @contextmanager
    def _videos(self, prompt: Any, options: dict[str, Any]) -> Iterator[Videos]:
        prompts = [] if prompt is None else [prompt] if isinstance(prompt, str | Timeline) else list(prompt)
        options = {name: value for name, value in options.items() if value is not None}
        if bool(prompts) == ("prompt_embeds" in options):
            raise InputError("give a prompt or `prompt_embeds`, and not both")
        if options.keys() >= {"negative_prompt", "negative_prompt_embeds"}:
            raise InputError("give `negative_prompt` or `negative_prompt_embeds`, not both")
        if not hasattr(self.experts[0], "prepare"):
            raise InputError("this pipeline needs MEVWanTransformer3DModel.from_wan(transformer, event_preset=None)")
        loop = {name: options.pop(name) for name in LoopOptions._fields if name in options}
        text = {name: options.pop(name) for name in TextOptions._fields if not isinstance(options.get(name, ""), str)}
        request = plan_request(self.info, prompts, check_options(options, _OPTIONS))
        for remark in request.settings.remarks:
            logger.warning(remark)
        with self.progress_bar(total=request.settings.sampling.num_inference_steps) as bar:
            yield Videos(self, request, LoopOptions(**loop), TextOptions(**text), step_done=bar.update)

    @classmethod
    def _class_for(cls, transformer_config: Any) -> Any:
        return MEVWanImagePipeline if cls is MEVWanPipeline and transformer_config.get("image_dim") else cls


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

    def encode_pictures(self, pictures: list[np.ndarray]) -> Tensor:
        pixels = self.image_processor(images=pictures, return_tensors="pt").to(self._execution_device)
        return self.image_encoder(**pixels, output_hidden_states=True).hidden_states[-2]
