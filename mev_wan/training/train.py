"""`mev-wan train`: the module and the data module under a recipe. The same call resumes a run that was stopped."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text
from mev_wan.files.content import hash_model_files
from mev_wan.files.stored import open_tensors, read_stored
from mev_wan.generation.load import accelerate
from mev_wan.models.adapters.settings import (
    CONFIG,
    DESIGN_IN_VERSION,
    WEIGHTS,
    AdapterConfig,
    AdapterDesign,
    find_adapter,
    try_bindings,
    write_adapter,
)
from mev_wan.models.folder import ModelFolder
from mev_wan.training.base import check_cache, experts_of
from mev_wan.training.cache.manifest import content_key, read_manifest
from mev_wan.training.data import EventDataModule
from mev_wan.training.engine.checkpoints import SafetensorsIO, Tensors, checkpoints_in
from mev_wan.training.engine.run import Run, earlier_run, open_run
from mev_wan.training.module import EventFlowMatching, starting_design
from mev_wan.training.monitors import Gates, Preflight, SampleVideos
from mev_wan.training.recipe import FlowSettings, Recipe

INIT_HASH = "init's hash"

logger = logging.getLogger(__name__)


def train(recipe: Recipe) -> Path:
    """Train, and return the adapter's folder. Everything is checked before the model's weights load."""
    model = _find_model(recipe)
    init, init_hash = _find_init(recipe)
    recipe = recipe.model_copy(update={"adapter": _design(recipe, init)})
    learns = try_bindings(*recipe.adapter.other_bindings)
    options: dict[str, Any] = recipe.data.model_dump()
    options |= {"prompt": "flat"} if recipe.adapter.event_preset == "flat" else {}
    options |= {"validation_count": recipe.validation.count, "context_parallel": recipe.parallel.context}
    data = EventDataModule(recipe.cache, **options, validate_on_training=True, seed=recipe.seed)
    unused_weights = learns or len(experts_of(model)) > 1  # the text attention ignores a learned binding's offset
    with open_run(recipe, "adapter", recipe.parallel.fsdp, recipe.parallel.context, unused_weights) as run:
        run.check_early_stopping(data.validation_metric)
        unrecorded = _flattened(adapter=DESIGN_IN_VERSION[1], flow=FlowSettings().model_dump())
        if run.has_steps_left(_identity(recipe, model, data) | {INIT_HASH: init_hash}, unrecorded):
            _fit(run, recipe, model, init, data)
        return run.result


def _fit(run: Run, recipe: Recipe, model: ModelFolder, init: Path | None, data: EventDataModule) -> None:
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(run.trainer.precision, torch.float32)
    module = EventFlowMatching.from_pretrained(
        model,
        init,
        design=recipe.adapter,
        dtype=dtype,
        optimizer=recipe.optimizer,
        context_parallel=recipe.parallel.context,
        **recipe.model_dump(include={"quantise", "gradient_checkpointing", "keep_attention", "seed", "ema_decay"}),
        **recipe.flow.model_dump(),
    )
    for expert in module.experts:
        accelerate(expert, recipe.compile, recipe.attention_backend, run.trainer.strategy.root_device)
    assert module.adapter_config is not None
    for latest in checkpoints_in(recipe.out)[-1:]:  # keep listing videos that have since left the cache
        module.adapter_config.trained_on = read_stored(latest / CONFIG, AdapterConfig).trained_on
    module.use_cache(data)
    data.drawn, data.epoch_length = run.start.batches, run.length
    if data.too_fast and run.trainer.is_global_zero:
        lines = (
            f"take {s.take}, {len(s.captions)} events from {s.first_event}: {s.speedup:.2f}×\n" for s in data.too_fast
        )
        write_text(recipe.out / "too-fast.txt", "".join(lines))
        logger.warning("%s lists the samples that are over data.max_speedup", recipe.out / "too-fast.txt")

    callbacks: list[Callback] = [Preflight(dtype, windowed=recipe.adapter.window is not None), Gates()]
    if recipe.samples.every:
        callbacks.append(SampleVideos(module, data, recipe))
    run.fit(AdapterCheckpointIO(module), callbacks, datamodule=data)
    module.save_adapter(run.result)


class AdapterCheckpointIO(SafetensorsIO):
    """Each checkpoint is also an adapter to sample with: the moving average, if there is one."""

    module: EventFlowMatching

    def write_weights(self, folder: Path, weights: Tensors, average: Tensors | None) -> Tensors:
        write_adapter(folder, *self.module.adapter_files(average or weights))
        return weights if average else {}

    def read_weights(self, folder: Path) -> Tensors:
        with open_tensors(folder / WEIGHTS) as file:
            return file.get_tensors()


def _find_model(recipe: Recipe) -> ModelFolder:
    manifest = read_manifest(recipe.cache)
    model = ModelFolder.find(recipe.model or manifest.model)
    if len(experts_of(model)) > 1 and (recipe.parallel.fsdp or recipe.samples.every):
        raise InputError(
            f"model {model.name}: only one of its two experts is on the card at a time, so leave out parallel.fsdp "
            "and samples.every; any checkpoint can be given to `mev-wan generate`"
        )
    check_cache(model, recipe.cache, manifest)
    if (heads := model.config("transformer")["num_attention_heads"]) % recipe.parallel.context:
        raise InputError(f"parallel.context, {recipe.parallel.context}, must divide the model's {heads} heads")
    return model


def _find_init(recipe: Recipe) -> tuple[Path | None, str | None]:
    """The adapter to start from, and its hash.

    Another run may replace or delete that adapter later, so a run that has a checkpoint goes on without it.
    """
    if recipe.init is None:
        return None, None
    earlier, saved = earlier_run(recipe.out), checkpoints_in(recipe.out)
    if earlier and saved and Path(earlier.recipe.get("init") or "").resolve() == Path(recipe.init).resolve():
        return saved[-1], earlier.identity.get(INIT_HASH)
    folder = find_adapter(recipe.init)[0]
    return folder, hash_model_files(folder, [folder / WEIGHTS])[:12]


def _design(recipe: Recipe, init: Path | None) -> AdapterDesign:
    """The design of the `init` adapter, or else the recipe's. A resumed run keeps its first release's defaults."""
    asked, design = recipe.adapter.model_dump(exclude_unset=True), recipe.adapter
    if init is not None:
        design = starting_design(recipe.adapter, find_adapter(init)[1])
        for key, value in asked.items():
            if value is not None and value != (its := getattr(design, key)):
                logger.warning("adapter.%s is %s, as in %s, and not the recipe's %s", key, its, recipe.init, value)
    kept: dict[str, Any] = {"lora_alpha": design.lora_alpha}  # counts as set, since run.json has checked it
    if (earlier := earlier_run(recipe.out)) and (then := DESIGN_IN_VERSION.get(earlier.began_in_version)):
        began = {key: earlier.identity.get(f"adapter.{key}", getattr(design, key)) for key in ("event_preset", *kept)}
        kept = then | kept if init else then | began | asked
    return design.model_copy(update=kept)


def _identity(recipe: Recipe, model: ModelFolder, data: EventDataModule) -> dict[str, Any]:
    """What decides the result, besides what the engine records of every run."""
    settings = recipe.model_dump(mode="json")
    return _flattened(adapter=settings["adapter"], data=settings["data"], flow=settings["flow"]) | {
        "ema_decay": recipe.ema_decay,
        "quantise": recipe.quantise,
        "base model's hash": model.fingerprint(*experts_of(model))[:12],
        "training data's hash": content_key([s.model_dump(exclude={"pictures"}) for s in data.training_samples])[:12],
    }


def _flattened(**sections: dict[str, Any]) -> dict[str, Any]:
    settings = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return {key: value for key, value in settings.items() if key not in ("data.num_workers", "flow.sampling_shift")}
