"""Lightning's Trainer, from a recipe's `trainer` section."""

import logging
import os
import re
from copy import deepcopy
from inspect import signature
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy

from mev_wan.errors import InputError
from mev_wan.runtime import Ranks, in_slurm_shell, working_dtype
from mev_wan.training.engine.callbacks import refuse_weight_averaging
from mev_wan.training.engine.recipes import RunRecipe
from mev_wan.training.engine.sharding import ShardedStrategy

# A run has its own checkpoints, progress bar and order of samples, and is one long epoch to Lightning.
FIXED = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "limit_train_batches": None,
    "max_epochs": 1,
    "check_val_every_n_epoch": None,
    "overfit_batches": 0,
}

logger = logging.getLogger(__name__)


def make_trainer(recipe: RunRecipe, fsdp: bool = False, unused_weights: bool = False) -> Trainer:
    """`unused_weights` says that a step leaves some trained weights without a gradient, which DDP must be told."""
    if fixed := sorted(recipe.trainer.keys() & FIXED.keys()):
        raise InputError(f"the recipe's trainer section cannot set {fixed[0]}; a run's length is max_steps")
    for name, argument in signature(Trainer).parameters.items():
        if recipe.trainer.get(name, "") is None and argument.default is not None:
            raise InputError(f"the recipe's trainer section gives {name} no value")

    csv = {"save_dir": str(recipe.out), "name": "logs"}
    board = csv | {"name": "tensorboard", "default_hp_metric": False}
    loggers = [{"class_path": "CSVLogger", "init_args": csv}, {"class_path": "TensorBoardLogger", "init_args": board}]
    defaults: dict[str, Any] = {"logger": loggers, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
    if recipe.validation.every is not None:  # Lightning counts batches, and a recipe steps
        accumulation = str(recipe.trainer.get("accumulate_grad_batches", 1))
        defaults["val_check_interval"] = recipe.validation.every * int(accumulation.isdecimal() and accumulation)
    elif "val_check_interval" not in recipe.trainer:
        defaults |= {"limit_val_batches": 0, "val_check_interval": 1}
    if "plugins" not in recipe.trainer:
        defaults["plugins"] = _slurm_plugins()
    if fsdp:
        if "strategy" in recipe.trainer:
            raise InputError("fsdp sets the strategy: leave out trainer.strategy")
        defaults["strategy"] = {"class_path": f"{ShardedStrategy.__module__}.{ShardedStrategy.__name__}"}
    settings: dict[str, Any] = defaults | recipe.trainer | FIXED
    if settings.get("precision") in ("16-true", "bf16-true"):
        settings["precision"] = settings["precision"].replace("true", "mixed")
        logger.warning("Training in %s: the trained weights stay float32", settings["precision"])
    if settings.get("accelerator", "auto") == "auto":  # Lightning would pick a Mac's MPS, which has no float64
        settings["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"

    trainer, changes = _instantiate(settings), {}
    card = torch.device("cuda", trainer.device_ids[0]) if isinstance(trainer.accelerator, CUDAAccelerator) else None
    if card and trainer.precision == "bf16-mixed" and working_dtype(card) == torch.float16:
        changes["precision"] = "32-true" if fsdp else "16-mixed"  # Lightning's FSDP2 has no loss scaler
        logger.warning("Training in %s: this card has no fused attention in bfloat16", changes["precision"])
    if unused_weights and trainer.world_size > 1 and settings.get("strategy", "auto") in ("auto", "ddp"):
        changes["strategy"] = "ddp_find_unused_parameters_true"
    trainer = _instantiate(settings | changes) if changes else trainer
    _check(trainer, str(settings.get("strategy")))
    return trainer


def _check(trainer: Trainer, asked_strategy: str) -> None:
    refuse_weight_averaging(trainer)
    # FSDP1 and DeepSpeed hide the weights from our checkpoints, and a spawned run's weights never come back.
    strategy = trainer.strategy
    known = isinstance(strategy, SingleDeviceStrategy | ShardedStrategy) or type(strategy) is DDPStrategy
    forks = strategy.launcher is not None and strategy.launcher.is_interactive_compatible
    if not known or forks or re.search("spawn|fork", asked_strategy):
        raise InputError("trainer.strategy must be auto or ddp, with no spawn or fork; to shard, set parallel.fsdp")
    if trainer.max_steps < 1 or trainer.accumulate_grad_batches < 1:
        raise InputError("trainer.max_steps and trainer.accumulate_grad_batches must each be at least 1")
    # Left to Lightning, each of eight launched processes would run a one-device recipe by itself, in one folder.
    asked, launched = trainer.num_devices * trainer.num_nodes, Ranks.from_environment().count
    started = launched if launched not in (1, asked) else trainer.world_size
    if started != asked:
        raise InputError(f"trainer.devices × num_nodes is {asked}, and the launcher started {started} processes")
    if isinstance(strategy, ParallelStrategy) and strategy.cluster_environment is not None:
        try:
            strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        except ValueError as error:
            raise InputError(f"the recipe's trainer section: {error}") from None


def _instantiate(settings: dict[str, Any]) -> Trainer:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Trainer, "trainer")
    try:  # on a copy, since the parser puts its own objects into the lists that it is given
        return parser.instantiate(parser.parse_object({"trainer": deepcopy(settings)})).trainer
    except (ArgumentError, MisconfigurationException, ValueError, TypeError, ImportError, RuntimeError) as error:
        raise InputError(f"the recipe's trainer section: {' '.join(str(error).split())}") from None


def _slurm_plugins() -> list[dict[str, str]] | None:
    """Lightning's cluster environment under SLURM, chosen as `Ranks` chooses. It detects torchrun by itself."""
    environment, package = os.environ, "lightning.pytorch.plugins.environments"
    if "SLURM_NTASKS" not in environment or "TORCHELASTIC_RUN_ID" in environment:
        return None
    if in_slurm_shell():
        return [{"class_path": f"{package}.LightningEnvironment"}]
    if (tasks := int(environment["SLURM_NTASKS"])) > 1:
        if "SLURM_NTASKS_PER_NODE" not in environment:
            raise InputError(
                f"this SLURM job has --ntasks={tasks}, which Lightning does not support: ask for --ntasks-per-node "
                "equal to trainer.devices, and start the command with srun"
            )
        if "SLURM_TASKS_PER_NODE" in environment and "SLURM_STEP_NUM_TASKS" not in environment:  # a job, and no step
            raise InputError(f"this SLURM job has {tasks} tasks, and only one is running: start the command with srun")
    return [{"class_path": f"{package}.SLURMEnvironment"}]
