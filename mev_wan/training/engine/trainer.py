"""Lightning's Trainer, from a recipe's `trainer` and `parallel` sections."""

import logging
import os
import warnings
from inspect import signature
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy, SingleDeviceStrategy

from mev_wan.errors import InputError
from mev_wan.runtime import Ranks, in_slurm_shell, working_dtype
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

logger = logging.getLogger(__name__)


def make_trainer(recipe: Recipe) -> Trainer:
    for package in ("pytorch", "fabric"):  # Lightning's adverts and notes on its internals
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings(
        "ignore", r".*(LeafSpec|does not have many workers|number of training batches|GPU available)"
    )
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
    if "plugins" not in recipe.trainer:
        defaults["plugins"] = _slurm_plugins()
    if recipe.parallel.fsdp:
        if "strategy" in recipe.trainer:
            raise InputError("parallel.fsdp sets the strategy: leave out trainer.strategy")
        defaults["strategy"] = {"class_path": "ModelParallelStrategy"}
    settings: dict[str, Any] = defaults | recipe.trainer | FIXED
    if settings.get("precision") in ("16-true", "bf16-true"):
        settings["precision"] = settings["precision"].replace("true", "mixed")
        logger.warning("Training in %s: the adapter's weights stay float32", settings["precision"])
    if settings.get("accelerator", "auto") == "auto":  # Lightning would pick a Mac's MPS, which has no float64
        settings["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = _instantiate(settings)
    card = torch.device("cuda", trainer.device_ids[0]) if isinstance(trainer.accelerator, CUDAAccelerator) else None
    if card and trainer.precision == "bf16-mixed" and working_dtype(card) == torch.float16:
        precision = "32-true" if recipe.parallel.fsdp else "16-mixed"  # Lightning's FSDP2 has no loss scaler
        logger.warning("Training in %s: this card has no fused attention in bfloat16", precision)
        trainer = _instantiate(settings | {"precision": precision})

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
    if isinstance(strategy, ParallelStrategy) and strategy.cluster_environment is not None:
        try:
            strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        except ValueError as error:
            raise InputError(f"the recipe's trainer section: {error}") from None
    if trainer.world_size % recipe.parallel.context:
        raise InputError(f"parallel.context, {recipe.parallel.context}, must divide the {trainer.world_size} processes")
    return trainer


def _instantiate(settings: dict[str, Any]) -> Trainer:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Trainer, "trainer")
    try:
        return parser.instantiate(parser.parse_object({"trainer": settings})).trainer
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
