"""diffusers' Wan pipeline, which here takes timelines as well as prompts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput

from mev_wan.errors import InputError
from mev_wan.models.given import Given
from mev_wan.models.request import plan_request
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import Method
from mev_wan.models.wan.denoising import CallOptions
from mev_wan.models.wan.loading import WanLoading
from mev_wan.models.wan.text import CutShort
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
        `flat`, `binding`, `vae_tiling`, `quantise`, `decoder`; `image`, `last_image`, `reference`, `video`, `redo`.
        Guidance's unconditional pass sees no events.
        """
        options |= {"negative_prompt": negative_prompt, "height": height, "width": width, "num_frames": num_frames}
        options |= {"num_inference_steps": num_inference_steps, "guidance_scale": guidance_scale}
        with self._videos(prompt, options) as batches:
            frames = torch.cat([videos.latents() if output_type == "latent" else videos.pixels() for videos in batches])
        if output_type != "latent":
            frames = self.video_processor.postprocess_video(frames, output_type=output_type)
        cut_short = [texts for videos in batches for texts in videos.cut_short]
        output = MEVWanPipelineOutput(frames, batches[0].method, cut_short if any(cut_short) else None)
        return output if return_dict else (frames,)

    def stream(self, prompt: Timeline | str, **options: Any) -> Iterator[np.ndarray]:
        """One video as uint8 [t,H,W,3] pieces, made as they are read, in memory that does not grow with them."""
        with self._videos(prompt, options) as (videos,):
            yield from videos.each()[0]

    @contextmanager
    def _videos(self, prompt: Any, options: dict[str, Any]) -> Iterator[list[Videos]]:
        """One batch for all the prompts, or one for each if timelines have their own pictures or events to redo."""
        prompts = [] if prompt is None else [prompt] if isinstance(prompt, str | Timeline) else list(prompt)
        options = {name: value for name, value in options.items() if value is not None}
        if bool(prompts) == ("prompt_embeds" in options):
            raise InputError("give a prompt or `prompt_embeds`, and not both")
        if options.keys() >= {"negative_prompt", "negative_prompt_embeds"}:
            raise InputError("give `negative_prompt` or `negative_prompt_embeds`, not both")
        if not hasattr(self.experts[0], "prepare"):
            raise InputError("this pipeline needs MEVWanTransformer3DModel.from_wan(transformer, event_preset=None)")
        call = CallOptions(**{name: options.pop(name) for name in CallOptions._fields if name in options})
        asked = check_options(options, _OPTIONS) | {"in_one_piece": call.latents is not None}
        apart = isinstance(asked.get("redo"), int | str) or any(
            isinstance(item, Timeline) and (item.keyframes or item.references) for item in prompts
        )
        groups = [[item] for item in prompts] if apart else [prompts]
        requests = [plan_request(self.info, group, asked) for group in groups]
        if len({request.settings.sampling.num_frames for request in requests}) > 1:
            raise InputError("these timelines differ in length: set `num_frames`, or make them one at a time")
        for remark in requests[0].settings.remarks:
            logger.warning(remark)
        with self.progress_bar(total=sum(request.steps for request in requests)) as bar:
            yield [Videos(self, r, call.share(n, len(groups)), step_done=bar.update) for n, r in enumerate(requests)]
