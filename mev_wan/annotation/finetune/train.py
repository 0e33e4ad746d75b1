"""One run, from a recipe to a folder that `local:DIR` opens. The same call resumes a run that was stopped."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from mev_wan.annotation.finetune.batches import Batches
from mev_wan.annotation.finetune.corpus import Corpus
from mev_wan.annotation.finetune.module import SegmenterTuning
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.annotation.finetune.saving import SegmenterFolder, SegmenterSupervisor
from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text
from mev_wan.files.locks import locked
from mev_wan.training.data import outlive_stop_signals
from mev_wan.training.engine.trainer import make_trainer
from mev_wan.training.monitors import Progress
from mev_wan.training.recipe import ParallelSettings, Recipe
from mev_wan.training.run_folder import RunRecord
from mev_wan.training.supervisor import Monitor
from mev_wan.vlm.local.chat import load
from mev_wan.vlm.local.folder import fetch, folder_version

logger = logging.getLogger(__name__)


def train_segmenter(recipe: SegmenterRecipe, corpus: Corpus) -> Path:
    """Train, and return the model's folder."""
    if (recipe.out / "adapter").exists():
        raise InputError(f"{recipe.out}: it holds an adapter's run; choose another --out")
    parallel = ParallelSettings(fsdp=recipe.fsdp)
    trainer = make_trainer(Recipe(cache=Path(), out=recipe.out, parallel=parallel, trainer=recipe.trainer))
    base = fetch(recipe.model)
    with locked(recipe.out, "run") if trainer.is_global_zero else nullcontext():
        return _run(recipe, corpus, base, trainer)


def _run(recipe: SegmenterRecipe, corpus: Corpus, base: Path, trainer: Trainer) -> Path:
    batches_a_step = trainer.world_size * trainer.accumulate_grad_batches
    folder, record = SegmenterFolder(recipe.out), _record(recipe, corpus, base, trainer, batches_a_step)
    steps = trainer.max_steps
    if (start := folder.starting_position(record, recipe.allow_changes, steps)) is None:
        return folder.model

    network, chat = load(base, recipe.data.max_side, torch.float32)  # small updates vanish in bfloat16
    shared = corpus.footage, chat, recipe.data.max_frames, network.config.get_text_config().max_position_embeddings
    batches = Batches(corpus.training, *shared, recipe.seed)
    batches[start.batches]  # a worker would wrap a fault that every example has in its traceback
    if trainer.is_global_zero:
        folder.open(record)
        if corpus.skipped:
            write_text(listing := recipe.out / "skipped.txt", "".join(f"{skip}\n" for skip in corpus.skipped))
            logger.warning("Left out %d, such as %s. %s lists all", len(corpus.skipped), corpus.skipped[0], listing)

    progress = Progress(start.step, steps, trainer.is_global_zero)
    monitors: list[Monitor] = [progress]
    if recipe.validation.every and corpus.validation:
        monitors.insert(0, _ValidationLoss(Batches(corpus.validation, *shared, seed=0)))
    trainer.callbacks += [supervisor := SegmenterSupervisor(folder, base, batches_a_step, monitors), progress]  # type: ignore[attr-defined]
    last = start.batches + (steps - start.step) * batches_a_step
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(start.batches + trainer.global_rank, last, trainer.world_size),
        num_workers=recipe.data.num_workers,
        worker_init_fn=outlive_stop_signals,
    )
    supervisor.fit(trainer, SegmenterTuning(network, recipe, steps), loader)
    return folder.model


def _record(recipe: SegmenterRecipe, corpus: Corpus, base: Path, trainer: Trainer, batches_a_step: int) -> RunRecord:
    settings = recipe.model_dump(mode="json")
    identity = {f"{part}.{key}": value for part in ("data", "optimizer") for key, value in settings[part].items()}
    del identity["data.num_workers"]
    identity |= {
        "seed": recipe.seed,
        "targets": recipe.targets,
        "trainer.max_steps": trainer.max_steps,
        "trainer.precision": trainer.precision,
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "number of batches a step (devices × accumulation)": batches_a_step,
        "base model's hash": folder_version(base),
        "training data's hash": corpus.fingerprint(),
    }
    settings["trainer"].pop("logger", None)  # its arguments may hold a service's key
    return RunRecord(identity=identity, recipe=settings)


class _ValidationLoss:
    """Every rank takes the same examples, so that FSDP's gathers stay in step."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    @torch.no_grad()
    def after_step(self, module: Any, state: Any, loss: float) -> dict[str, float]:
        settings, trainer = module.recipe.validation, module.trainer
        if trainer.global_step % settings.every:
            return {}
        batches = (self.batches[number] for number in range(min(settings.count, len(self.batches.examples))))
        with trainer.precision_plugin.forward_context():
            losses = [float(module.loss(trainer.strategy.batch_to_device(batch))) for batch in batches]
        return {"validation_loss": sum(losses) / len(losses)}
