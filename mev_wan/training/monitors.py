"""Callbacks that watch over an adapter's run. They do not change its result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from lightning import Callback, Trainer

from mev_kernels.backends import default_backend
from mev_kernels.block.check import check_fusions
from mev_kernels.check import check_backends, check_window, working_sdpa_backends
from mev_kernels.first_use import CHECKED_DEVICES
from mev_wan.data import write_video
from mev_wan.errors import InputError
from mev_wan.models.vae import decode_latents
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.training.cache.manifest import Sample
from mev_wan.training.data import Draw, EventDataModule
from mev_wan.training.engine.callbacks import StepCallback
from mev_wan.training.engine.sharding import unsharded
from mev_wan.training.module import EventFlowMatching
from mev_wan.training.recipe import Recipe

logger = logging.getLogger(__name__)


class Preflight(Callback):
    """`doctor`'s quick check, before a run relies on the kernels: they may never have been tested on this GPU."""

    def __init__(self, dtype: torch.dtype, windowed: bool) -> None:
        self.dtype, self.windowed = dtype, windowed

    def on_fit_start(self, trainer: Trainer, _: object) -> None:
        if (device := trainer.strategy.root_device).type not in CHECKED_DEVICES:
            return
        unused = {"xformers"} if default_backend() in ("auto", "triton") else {"xformers", "triton"}
        advice = "See `mev-wan doctor`; MEV_KERNELS_BACKEND=sdpa trains without the Triton kernels"
        for check in (*check_backends(device, [self.dtype]), *check_fusions(device, [self.dtype])):
            if check.status == "wrong" and check.backend not in unused:
                raise InputError(f"{check.backend} is wrong on {device}: {check.reason} {advice}")
        if self.windowed and (check := check_window(device, [self.dtype])[0]).status == "wrong":
            raise InputError(f"windowed self-attention is wrong on {device}: {check.reason} See `mev-wan doctor`")
        if set(working_sdpa_backends(device, self.dtype)) <= {"math"}:
            logger.warning("torch has no fused attention on %s, and its math path takes 26 GB a layer at 480p", device)


class Gates(StepCallback):
    """Logs how far each block's event branch has opened. A second expert's blocks are numbered after the first's."""

    def after_step(self, trainer: Trainer, module: EventFlowMatching) -> None:
        if gates := module.gates():
            opened = torch.cat([unsharded(gate) for gate in gates]).tanh()
            module.log_dict({f"gate/{n:02d}": value for n, value in enumerate(opened)})


class SampleVideos(StepCallback):
    """Videos for the timelines of cached samples, whose text is encoded already: no text encoder is loaded."""

    def __init__(self, module: EventFlowMatching, data: EventDataModule, recipe: Recipe) -> None:
        self.data, self.settings, self.out = data, recipe.samples, recipe.out / "samples"
        config = module.adapter_files({})[0]
        parts = {"tokenizer": None, "text_encoder": None, "transformer": module.transformer, "transformer_2": None}
        self.pipe = MEVWanPipeline.from_pretrained(config.base, **parts)
        assert config.sampling
        sampling = config.sampling.replace(num_inference_steps=self.settings.steps)
        self.pipe.sampling = sampling.replace(shift=sampling.shift or config.flow_shift)
        self.pipe.vae.enable_tiling()
        self.pipe.set_progress_bar_config(desc="Sampling", leave=False)

    @torch.no_grad()
    def between_steps(self, trainer: Trainer, module: EventFlowMatching, last: bool) -> None:
        step, vae, videos = trainer.global_step, self.pipe.vae, []
        if step % (self.settings.every or 1) and not last:
            return
        module.zero_grad()  # the step is over, and sampling can use the memory
        # Ranks that share a pass must all make it, and one of them giving up would hang the rest.
        together = module.device_mesh is not None or module.context_parallel > 1
        if together or trainer.is_global_zero:
            with nullcontext() if together else _surviving_out_of_memory(step):
                vae.to(module.device)  # the pipeline takes its device from its parts
                with module.averaged(), trainer.precision_plugin.forward_context():
                    samples = self.data.examples(self.settings.count)
                    videos = [self._denoise(module, sample, seed) for seed, sample in enumerate(samples)]
        with _surviving_out_of_memory(step):
            for index, latents in enumerate(videos if trainer.is_global_zero else []):
                path = self.out / f"step-{step:06d}-{index}.mp4"
                write_video(path, decode_latents(vae, latents)[0], self.pipe.sampling.fps)
        vae.to("cpu")
        torch.cuda.empty_cache()

    def _denoise(self, module: EventFlowMatching, sample: Sample, seed: int) -> torch.Tensor:
        batch, (frames, height, width) = self.data.batches[Draw([sample], seed)].to(module.device), sample.shape
        events = None if module.design.event_preset == "flat" else batch.events
        return self.pipe(
            prompt_embeds=module.experts[0].prepare(batch.text, events, batch.frame_times),
            negative_prompt_embeds=batch.empty_text,
            height=height,
            width=width,
            num_frames=frames,
            generator=torch.Generator().manual_seed(seed),
            output_type="latent",
        ).frames


@contextmanager
def _surviving_out_of_memory(step: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        logger.warning("No memory for the sample videos of step %d; training goes on", step)
