"""One run, from a recipe to a folder that `local:DIR` opens. The same call resumes a run that was stopped."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from mev_wan.annotation.finetune.batches import AnswerBatches
from mev_wan.annotation.finetune.corpus import Corpus
from mev_wan.annotation.finetune.module import SegmenterTuning
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.files.atomic import write_text
from mev_wan.training.engine.checkpoints import SafetensorsIO
from mev_wan.training.engine.run import Run, earlier_run, open_run
from mev_wan.training.engine.signals import outlive_stop_signals
from mev_wan.vlm.local.chat import load
from mev_wan.vlm.local.model import fetch, folder_version

BASE_HASH = "base model's hash"

logger = logging.getLogger(__name__)


def train_segmenter(recipe: SegmenterRecipe, corpus: Corpus) -> Path:
    """Train, and return the model's folder."""
    with open_run(recipe, "model", recipe.fsdp) as run:
        run.check_early_stopping("validation_loss" if corpus.validation else None)
        base, earlier = fetch(recipe.model), earlier_run(recipe.out)
        if earlier:  # the base may be another run's result, which is renamed NAME-step-N when that run continues
            versions = [base, *base.parent.glob(f"{base.name}-step-*")]
            base = next((path for path in versions if folder_version(path) == earlier.identity.get(BASE_HASH)), base)
        identity = {f"data.{key}": value for key, value in recipe.data if key != "num_workers"} | {
            "targets": recipe.targets,
            BASE_HASH: folder_version(base),
            "training data's hash": corpus.fingerprint(),
        }
        if run.has_steps_left(identity):
            _fit(run, recipe, corpus, base)
        return run.result


def _fit(run: Run, recipe: SegmenterRecipe, corpus: Corpus, base: Path) -> None:
    network, chat = load(base, recipe.data.max_side, torch.float32)  # small updates vanish in bfloat16
    shared = corpus.footage, chat, recipe.data.max_frames, network.config.get_text_config().max_position_embeddings
    batches, trainer = AnswerBatches(corpus.training, *shared, recipe.seed), run.trainer
    batches[run.start.batches]  # if no example can be read, fail here with a message, not in a worker with a traceback
    if corpus.skipped and trainer.is_global_zero:
        write_text(listing := recipe.out / "skipped.txt", "".join(f"{skip}\n" for skip in corpus.skipped))
        logger.warning("Left out %d, such as %s. %s lists all", len(corpus.skipped), corpus.skipped[0], listing)

    def loader(examples: AnswerBatches, numbers: range) -> DataLoader:
        workers = recipe.data.num_workers
        return DataLoader(
            examples, batch_size=None, sampler=numbers, num_workers=workers, worker_init_fn=outlive_stop_signals
        )

    first, ranks = run.start.batches + trainer.global_rank, trainer.world_size
    data: dict[str, Any] = {"train_dataloaders": loader(batches, range(first, first + run.length * ranks, ranks))}
    if corpus.validation:  # every rank takes the same examples, so that FSDP's gathers stay in step
        count = min(recipe.validation.count, len(corpus.validation))
        data["val_dataloaders"] = loader(AnswerBatches(corpus.validation, *shared, seed=0), range(count))
    module = SegmenterTuning(network, recipe)
    run.fit(SafetensorsIO(module), **data)
    module.save_model(run.result, base)
