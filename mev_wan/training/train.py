"""One training run, from a recipe to an adapter folder. The same call resumes a run that was stopped."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch.utils.checkpoint import checkpoint

from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text
from mev_wan.files.locks import locked
from mev_wan.generation.load import accelerate
from mev_wan.models.adapters.settings import SHAPE_KEYS, AdapterConfig, video_mark
from mev_wan.models.adapters.weights import adapter_parameters, add_adapter, base_probe
from mev_wan.models.folder import ENCODERS, ModelFolder
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.training.cache.held_out import CacheSplit
from mev_wan.training.cache.manifest import Manifest, Sample, content_key, read_manifest
from mev_wan.training.data import CachedBatches, make_loader
from mev_wan.training.engine.trainer import make_trainer
from mev_wan.training.module import EventFlowMatching
from mev_wan.training.monitors import FixedNoiseLoss, Gates, Progress, SampleVideos
from mev_wan.training.order import BatchOrder
from mev_wan.training.preflight import Preflight
from mev_wan.training.recipe import Recipe
from mev_wan.training.run_folder import RunFolder, RunRecord
from mev_wan.training.supervisor import Monitor, Supervisor

logger = logging.getLogger(__name__)


def train(recipe: Recipe) -> Path:
    """Train, and return the adapter's folder. Everything is checked before the model's weights load."""
    manifest = read_manifest(recipe.cache)
    model = _find_model(recipe, manifest)
    split = CacheSplit(recipe.cache)
    manifest.samples = split.usable(manifest.samples)
    batches = CachedBatches(recipe, manifest, model.grid.frame_stride)
    trainer = make_trainer(recipe)
    with locked(recipe.out, "run") if trainer.is_global_zero else nullcontext():
        return _run(recipe, manifest, split, model, batches, trainer)


def _run(
    recipe: Recipe, manifest: Manifest, split: CacheSplit, model: ModelFolder, batches: CachedBatches, trainer: Trainer
) -> Path:
    samples, too_fast = _training_samples(recipe, manifest)
    replica, replicas = (n // recipe.parallel.context for n in (trainer.global_rank, trainer.world_size))
    batches_a_step = replicas * trainer.accumulate_grad_batches

    folder, record = RunFolder(recipe.out), _record(recipe, model, samples, trainer, batches_a_step)
    steps = trainer.max_steps
    if (start := folder.starting_position(record, recipe.allow_changes, steps)) is None:
        return folder.adapter

    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(trainer.precision, torch.float32)
    transformer = _load_transformer(model, recipe, dtype)
    accelerate(transformer, recipe.compile, recipe.attention_backend, trainer.strategy.root_device)
    config = AdapterConfig(
        base=model.name,
        base_shape={key: transformer.config[key] for key in SHAPE_KEYS},
        design=recipe.adapter,
        trained_on=sorted({*map(video_mark, split.names_of(samples)), *folder.trained_on()}),
        flow_shift=recipe.flow.shift or model.flow_shift,
        sampling=manifest.settings,
    )
    if trainer.is_global_zero:
        folder.open(record)
        if too_fast:
            write_text(recipe.out / "too-fast.txt", "".join(f"{line}\n" for line in too_fast))
            logger.warning("%d samples are over data.max_speedup: see %s", len(too_fast), recipe.out / "too-fast.txt")

    progress = Progress(start.step, steps, trainer.is_global_zero)
    monitors = [Gates(), *_watchers(recipe, manifest, samples, batches, model, transformer, config), progress]
    supervisor = Supervisor(folder, config, base_probe(transformer), batches_a_step, monitors)
    preflight = Preflight(dtype, windowed=recipe.adapter.window is not None)
    trainer.callbacks += [preflight, supervisor, progress]  # type: ignore[attr-defined]

    numbers = range(start.batches + replica, start.batches + (steps - start.step) * batches_a_step, replicas)
    loader = make_loader(
        batches, BatchOrder(samples, recipe.data.batch_size, recipe.seed), numbers, recipe.data.num_workers
    )
    supervisor.fit(trainer, EventFlowMatching(transformer, recipe, config.flow_shift, steps), loader)
    return folder.adapter


def _find_model(recipe: Recipe, manifest: Manifest) -> ModelFolder:
    model = ModelFolder.find(recipe.model or manifest.model)
    if (model.path / "transformer_2").is_dir():
        raise InputError(f"model {model.name}: it has two experts, as Wan2.2's A14B does, and train fits only one")
    # The cache's own Hub repo is taken at its word, which spares a training node the 23 GB text encoder.
    same_repo = model.hub_options is not None and model.name == manifest.model
    if not same_repo and model.fingerprint(*ENCODERS) != manifest.encoders:
        raise InputError(
            f"{recipe.cache}: prepared with {manifest.model}, and the VAE or text encoder of {model.name} "
            "differs from that; prepare it again"
        )
    if (heads := model.config("transformer")["num_attention_heads"]) % recipe.parallel.context:
        raise InputError(f"parallel.context, {recipe.parallel.context}, must divide the model's {heads} heads")
    return model


def _training_samples(recipe: Recipe, manifest: Manifest) -> tuple[list[Sample], list[str]]:
    """Those to train on, and a line for each that plays too fast."""
    cap = recipe.data.max_speedup or float("inf")
    samples = [sample for sample in manifest.samples if sample.split == "train"]
    if not (kept := [sample for sample in samples if sample.speedup <= cap]):
        raise InputError(
            f"{recipe.cache}: no training sample" + (f" within data.max_speedup, {cap:g}" if samples else "")
        )
    return kept, [
        f"take {s.take}, {len(s.captions)} events from {s.first_event}: {s.speedup:.2f}×"
        for s in samples
        if s.speedup > cap
    ]


def _record(
    recipe: Recipe, model: ModelFolder, samples: list[Sample], trainer: Trainer, batches_a_step: int
) -> RunRecord:
    settings = recipe.model_dump(mode="json")
    identity: dict[str, Any] = {
        f"{section}.{key}": value
        for section in ("adapter", "data", "flow", "optimizer")
        for key, value in settings[section].items()
        if key != "num_workers"
    }
    identity |= {
        "seed": recipe.seed,
        "ema_decay": recipe.ema_decay,
        "trainer.max_steps": trainer.max_steps,
        "trainer.precision": trainer.precision,
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "number of batches a step (devices × accumulation)": batches_a_step,
        "base model's hash": model.fingerprint("transformer")[:12],
        "training data's hash": content_key([sample.model_dump() for sample in samples])[:12],
    }
    settings["trainer"].pop("logger", None)  # its arguments may hold a service's key
    return RunRecord(identity=identity, recipe=settings)


def _load_transformer(model: ModelFolder, recipe: Recipe, dtype: torch.dtype) -> MEVWanTransformer3DModel:
    folder = model.fetch(["transformer"]) / "transformer"
    transformer = MEVWanTransformer3DModel.from_pretrained(folder, dtype=dtype, event_preset=None)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        add_adapter(transformer, recipe.adapter)
    for weight in adapter_parameters(transformer).values():
        weight.data = weight.data.float()  # small updates vanish in bfloat16
    if recipe.gradient_checkpointing:
        transformer.enable_gradient_checkpointing(
            None if recipe.keep_attention else partial(checkpoint, use_reentrant=False)
        )
    return transformer.train()


def _watchers(
    recipe: Recipe,
    manifest: Manifest,
    samples: list[Sample],
    batches: CachedBatches,
    model: ModelFolder,
    transformer: MEVWanTransformer3DModel,
    config: AdapterConfig,
) -> list[Monitor]:
    """The validation loss and the sample videos. With no validation split they use training samples, and say so."""
    held_out = [sample for sample in manifest.samples if sample.split == "validation"]
    pool = held_out or samples
    watchers: list[Monitor] = []

    def spread(count: int) -> list[Sample]:
        return pool[:: max(1, len(pool) // count)][:count]

    if every := recipe.validation.every:
        name = "validation_loss" if held_out else "fixed_noise_training_loss"
        watchers.append(FixedNoiseLoss(name, batches, spread(recipe.validation.count), every))
    if every := recipe.samples.every:
        parts = {"tokenizer": None, "text_encoder": None, "transformer": transformer, "transformer_2": None}
        pipe = MEVWanPipeline.from_pretrained(model.name, **parts)
        pipe.use_settings(config.sampling.replace(num_inference_steps=recipe.samples.steps), config.flow_shift)
        pipe.adapter_window = recipe.adapter.window
        watchers.append(SampleVideos(pipe, batches, spread(recipe.samples.count), every, recipe.out / "samples"))
    return watchers
