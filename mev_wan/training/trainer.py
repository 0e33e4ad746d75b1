"""Lightning's Trainer, from a recipe's `trainer` and `parallel` sections."""

import logging
import warnings
from inspect import signature
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from mev_wan.errors import InputError
from mev_wan.training.caching.ranks import Ranks
from mev_wan.training.recipe import Recipe

# The run has its own checkpoints, progress bar and order of samples, and is one long epoch to Lightning.
FIXED = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "limit_train_batches": None,
    "max_epochs": 1,
    "overfit_batches": 0,
}


def make_trainer(recipe: Recipe) -> Trainer:
    for package in ("pytorch", "fabric"):  # Lightning's adverts and notes on its internals
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r".*(LeafSpec|does not have many workers|number of training batches)")
    if fixed := sorted(recipe.trainer.keys() & FIXED.keys()):
        raise InputError(f"the recipe's trainer section cannot set {fixed[0]}; a run's length is max_steps")

    for name, argument in signature(Trainer).parameters.items():
        if recipe.trainer.get(name, "") is None and argument.default is not None:
            raise InputError(f"the recipe's trainer section gives {name} no value")

    logs = {"save_dir": str(recipe.out), "name": "logs"}
    defaults: dict[str, Any] = {
        "logger": [
            {"class_path": "CSVLogger", "init_args": logs | {"flush_logs_every_n_steps": 20}},
            {
                "class_path": "TensorBoardLogger",
                "init_args": logs | {"name": "tensorboard", "default_hp_metric": False},
            },
        ],
        "log_every_n_steps": 1,
    }
    if recipe.parallel.fsdp:
        if "strategy" in recipe.trainer:
            raise InputError("parallel.fsdp sets the strategy: leave out trainer.strategy")
        defaults["strategy"] = {"class_path": "ModelParallelStrategy"}
    settings: dict[str, Any] = defaults | recipe.trainer | FIXED
    if settings.get("precision") in ("16-true", "bf16-true"):
        settings["precision"] = settings["precision"].replace("true", "mixed")
        logging.getLogger(__name__).warning("Training in %s: the adapter's weights stay float32", settings["precision"])
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Trainer, "trainer")
    try:
        trainer: Trainer = parser.instantiate(parser.parse_object({"trainer": settings})).trainer
    except (ArgumentError, MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise InputError(f"the recipe's trainer section: {' '.join(str(error).split())}") from None

    # FSDP1 and DeepSpeed hide the weights from our checkpoints, and a spawned run's progress never comes back.
    strategy = trainer.strategy
    known = isinstance(strategy, SingleDeviceStrategy | ModelParallelStrategy) or type(strategy) is DDPStrategy
    if not known or getattr(strategy, "_start_method", "popen") != "popen":
        raise InputError("trainer.strategy must be auto or ddp, with no spawn or fork; to shard, set parallel.fsdp")
    if trainer.max_steps < 1 or trainer.accumulate_grad_batches < 1:
        raise InputError("trainer.max_steps and trainer.accumulate_grad_batches must each be at least 1")
    # Left to Lightning, each of eight launched processes would run a one-device recipe by itself, in one folder.
    asked, launched = trainer.num_devices * trainer.num_nodes, Ranks.from_environment().count
    started = launched if launched not in (1, asked) else trainer.world_size
    if started != asked:
        raise InputError(
            f"trainer.devices × trainer.num_nodes is {asked}, and the launcher started {started} processes"
        )
    if trainer.world_size % recipe.parallel.context:
        raise InputError(f"parallel.context, {recipe.parallel.context}, must divide the {trainer.world_size} processes")
    return trainer
