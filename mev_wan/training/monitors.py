"""Looking at a run while it trains. None of this changes its result."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from mev_wan.data import write_video
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.vae import decode_latents
from mev_wan.progress import track
from mev_wan.training.cache.manifest import Sample
from mev_wan.training.data import Batch, CachedBatches
from mev_wan.training.module import EventFlowMatching
from mev_wan.training.order import Draw
from mev_wan.training.parallel import whole
from mev_wan.training.state import TrainingState

logger = logging.getLogger(__name__)


class Progress(Callback):
    """One bar for the whole run, and the share of each step that goes by between one batch and the next."""

    def __init__(self, first_step: int, steps: int, shown: bool) -> None:
        self.bar = track(range(steps), "Training", initial=first_step, disable=not shown)
        self.waited = self.worked = 0.0
        self.mark = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.waited += self._lap()

    def on_train_batch_end(self, *_: Any) -> None:
        self.worked += self._lap()

    def after_step(self, module: EventFlowMatching, state: TrainingState, loss: float) -> dict[str, float]:
        self.bar.set_postfix(loss=loss, refresh=False)
        self.bar.update()
        seconds = self.waited + self.worked + self._lap()
        metrics = {"step_seconds": seconds, "data_wait_share": self.waited / seconds}
        self.waited = self.worked = 0.0
        return metrics

    def teardown(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    on_exception = teardown

    def _lap(self) -> float:
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous


class Gates:
    def after_step(self, module: EventFlowMatching, state: TrainingState, loss: float) -> dict[str, float]:
        gates = [whole(weight) for name, weight in state.weights.items() if name.endswith(".gate")]
        return {f"gate/{n:02d}": value for n, value in enumerate(torch.cat(gates).tanh().tolist())} if gates else {}


class FixedNoiseLoss:
    """The loss of the same samples at the same noise every time, so that it moves only with the weights."""

    def __init__(self, name: str, batches: CachedBatches, samples: Sequence[Sample], every: int) -> None:
        self.name, self.batches, self.samples, self.every = name, batches, samples, every

    @torch.no_grad()
    def after_step(self, module: EventFlowMatching, state: TrainingState, loss: float) -> dict[str, float]:
        if not _due(module, self.every):
            return {}
        trainer, count, context = module.trainer, len(self.samples), module.recipe.parallel.context
        replica, replicas = trainer.global_rank // context, trainer.world_size // context
        total = torch.zeros((), dtype=torch.float32, device=module.device)
        with state.averaged(), trainer.precision_plugin.forward_context():
            # Sharded ranks must make equally many passes, so some repeat a sample and leave it out of the sum.
            for index in range(replica, count + -count % replicas, replicas):
                value = module.loss(_batch(module, self.batches, self.samples[index % count], index), drop_conditions=0)
                total += value if index < count else 0
        return {self.name: float(trainer.strategy.reduce(total, reduce_op="sum")) / context / count}


class SampleVideos:
    """Videos for the timelines of cached samples, whose text is encoded already: no text encoder is loaded."""

    def __init__(
        self, pipe: MEVWanPipeline, batches: CachedBatches, samples: Sequence[Sample], every: int, out: Path
    ) -> None:
        self.pipe, self.vae, self.batches, self.samples, self.every, self.out = (
            pipe,
            pipe.vae,
            batches,
            samples,
            every,
            out,
        )
        self.vae.enable_tiling()
        pipe.set_progress_bar_config(desc="Sampling", leave=False)

    @torch.no_grad()
    def after_step(self, module: EventFlowMatching, state: TrainingState, loss: float) -> dict[str, float]:
        if not _due(module, self.every):
            return {}
        module.zero_grad()  # the step is over, and sampling can use the memory
        parallel, videos = module.recipe.parallel, []
        # Ranks that share a pass must all make it, and one of them giving up would hang the rest.
        together = parallel.fsdp or parallel.context > 1
        if together or module.trainer.is_global_zero:
            with nullcontext() if together else _surviving_out_of_memory(module.global_step):
                self.vae.to(module.device)  # the pipeline takes its device from its parts
                with state.averaged(), module.trainer.precision_plugin.forward_context():
                    videos = [self._denoise(module, sample, seed) for seed, sample in enumerate(self.samples)]
        with _surviving_out_of_memory(module.global_step):
            for index, latents in enumerate(videos if module.trainer.is_global_zero else []):
                path = self.out / f"step-{module.global_step:06d}-{index}.mp4"
                write_video(path, decode_latents(self.vae, latents)[0], self.pipe.sampling.fps)
        self.vae.to("cpu")
        torch.cuda.empty_cache()
        return {}

    def _denoise(self, module: EventFlowMatching, sample: Sample, seed: int) -> torch.Tensor:
        batch, (frames, height, width) = _batch(module, self.batches, sample, seed), sample.shape
        return self.pipe(
            prompt_embeds=module.transformer.prepare(batch.text, module.events_of(batch), batch.frame_times),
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


def _due(module: EventFlowMatching, every: int) -> bool:
    return module.global_step % every == 0 or module.global_step == module.steps


def _batch(module: EventFlowMatching, batches: CachedBatches, sample: Sample, seed: int) -> Batch:
    return module.transfer_batch_to_device(batches[Draw([sample], seed)], module.device, 0)
