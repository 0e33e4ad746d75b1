"""Where a checkpoint is written and read: Lightning's state, as a folder of safetensors and JSON with no pickles."""

import logging
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins import CheckpointIO
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from torch import Tensor

from mev_wan.errors import DivergenceError, InputError
from mev_wan.files.atomic import PARTIAL, atomic_path
from mev_wan.files.stored import open_tensors, read_stored, save_tensors, write_stored
from mev_wan.training.engine.callbacks import MovingAverage, StepCallback
from mev_wan.training.engine.module import PartlyFrozenModule
from mev_wan.training.engine.sharding import sharded_like, unsharded

POSITION, STATE = "training.json", "training.safetensors"
Tensors = dict[str, Tensor]

logger = logging.getLogger(__name__)


class Position(BaseModel):
    """`training.json`. Version 1 has no `optimizer` or `callbacks`, and a run's last step had no checkpoint."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: Literal[1, 2] = 2
    step: NonNegativeInt = 0
    batches: NonNegativeInt = 0  # over all ranks
    loss_scaler: dict[str, int | float] = {}  # the state of float16's, and empty in any other precision
    optimizer: dict[str, Any] = {}  # the rest of its state, where that is more than a few tensors for each weight
    callbacks: dict[str, Any] = {}


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal())
    return sorted(found, key=lambda path: int(path.name[5:]))


def last_position(run: Path) -> Position:
    return read_stored(latest[0] / POSITION, Position) if (latest := checkpoints_in(run)[-1:]) else Position()


class SafetensorsIO(CheckpointIO):
    """Tensors are stored unsharded and by their weight's name, so a run can resume on other devices, sharded or not."""

    def __init__(self, module: PartlyFrozenModule) -> None:
        super().__init__()
        self.module = module

    def write_weights(self, folder: Path, weights: Tensors, average: Tensors | None) -> Tensors:
        """A subclass may write files of its own. Returns the weights that `training.safetensors` must hold."""
        return weights

    def read_weights(self, folder: Path) -> Tensors:
        """What `write_weights` wrote."""
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        trainer, (saved,) = self.module.trainer, checkpoint["optimizer_states"]
        names, arguments = self._names(trainer.optimizers[0]), signature(type(trainer.optimizers[0])).parameters
        tensors: Tensors = {}
        numbers: dict[str, dict[str, Any]] = {}
        for index, state in saved["state"].items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    tensors[f"{key}/{names[index]}"] = value
                else:
                    numbers.setdefault(names[index], {})[key] = value
        # A resumed optimizer takes its arguments from the recipe. Some also keep running totals in their groups.
        fresh = {*arguments, "params", "lr", "initial_lr"}
        groups = [{key: value for key, value in group.items() if key not in fresh} for group in saved["param_groups"]]
        position = Position(
            step=checkpoint["global_step"],
            batches=checkpoint["batches"],
            loss_scaler=trainer.precision_plugin.state_dict(),
            optimizer=_packed({"state": numbers, "groups": groups}, "optimizer", tensors),
        )
        average = checkpoint["callbacks"].pop(MovingAverage.__qualname__, None)
        checkpoint["callbacks"].pop(Timer.__qualname__, None)  # `max_time` limits each launch, and not their sum
        for key, state in checkpoint["callbacks"].items():
            try:
                position.callbacks[key] = _packed(state, f"callback {key}", tensors)
            except InputError as error:
                logger.warning("%s, so that callback will start afresh if the run resumes", error)
        weights = {name: checkpoint["state_dict"][key] for name, key in self.module.state_keys().items()}
        with atomic_path(Path(path), durable=True) as draft:
            write_stored(draft / POSITION, position)
            tensors |= {f"weight/{name}": w for name, w in self.write_weights(draft, weights, average).items()}
            save_tensors(draft / STATE, tensors)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        try:
            return self._load(Path(path))
        except (InputError, KeyError) as error:
            cause = error if isinstance(error, InputError) else f"{path}: it lacks {error}"
            raise InputError(f"{cause}; delete {path} to resume from the checkpoint before it") from None

    def remove_checkpoint(self, path: Any) -> None:
        """It is renamed first, so that a kill never leaves half a checkpoint under its name."""
        with TemporaryDirectory(dir=Path(path).parent, prefix=PARTIAL) as trash:
            Path(path).rename(Path(trash, Path(path).name))

    def _load(self, folder: Path) -> dict[str, Any]:
        trainer, trained = self.module.trainer, self.module.trained()
        position = read_stored(folder / POSITION, Position)
        adapter = {n: sharded_like(trained[n], w) for n, w in self.read_weights(folder).items() if n in trained}
        by_weight: dict[str, Tensors] = {name: {} for name in trained}
        others = {}
        with open_tensors(folder / STATE) as file:
            for stored in file.keys():  # noqa: SIM118 (not a dict); one at a time, as all may not fit a rank
                key, _, name = stored.partition("/")
                tensor = file.get_tensor(stored).clone()  # not mapped from the file, which a later step deletes
                if name in trained:
                    by_weight[name][key] = sharded_like(trained[name], tensor)
                else:
                    others[stored] = tensor
        weights = {n: state.pop("weight") if "weight" in state else adapter[n] for n, state in by_weight.items()}

        # Learning rates follow from the recipe and the step, so a run that was made longer follows its new schedule.
        fresh = self.module.configure_optimizers()
        optimizer, scheduler = fresh["optimizer"], fresh["lr_scheduler"]["scheduler"]
        extra, groups = _unpacked(position.optimizer, others), optimizer.state_dict()["param_groups"]
        for group, totals in zip(groups, extra.get("groups", []), strict=False):
            group.update(totals)
        for group, schedule in zip(groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * schedule(position.step)
        states = (by_weight[name] | extra.get("state", {}).get(name, {}) for name in self._names(optimizer))
        callbacks = _unpacked(position.callbacks, others) | {MovingAverage.__qualname__: adapter}
        return {
            "state_dict": {key: weights[name] for name, key in self.module.state_keys().items()},
            "optimizer_states": [{"state": {n: s for n, s in enumerate(states) if s}, "param_groups": groups}],
            "lr_schedulers": [scheduler.state_dict() | {"last_epoch": position.step}],
            "callbacks": {c.state_key: callbacks[c.state_key] for c in trainer.callbacks if c.state_key in callbacks},  # type: ignore[attr-defined]
            **({type(trainer.precision_plugin).__qualname__: position.loss_scaler} if position.loss_scaler else {}),
            **_place_after(position.step, trainer.accumulate_grad_batches),
        }

    def _names(self, optimizer: torch.optim.Optimizer) -> list[str]:
        """An optimizer's state dict numbers its weights in this order."""
        names = {weight: name for name, weight in self.module.trained().items()}
        return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def _place_after(step: int, accumulation: int) -> dict[str, Any]:
    """The counters of a checkpoint that Lightning 2.6 saves at the end of a step. Later versions migrate them.

    They are worked out and not stored, since a run may resume with more devices and less accumulation.
    """

    def progress(**counts: int) -> dict[str, Any]:
        return {"total": counts, "current": counts}

    done = step * accumulation
    batches = progress(ready=done, started=done, processed=done, completed=done - 1) | {"is_last_batch": False}
    optimizer = {"step": progress(ready=step, completed=step), "zero_grad": progress()}
    loop = {
        "epoch_progress": progress(ready=1, started=1),
        "epoch_loop.batch_progress": batches,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
    }
    return {"pytorch-lightning_version": "2.6.0", "epoch": 0, "global_step": step, "loops": {"fit_loop": loop}}


def _packed(value: Any, place: str, tensors: Tensors) -> Any:
    """The value as JSON. Each tensor in it moves to `tensors`, and leaves its name behind."""
    if isinstance(value, Tensor):
        tensors[place] = value.detach().clone()
        return {"$tensor": place}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _packed(item, f"{place}.{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_packed(item, f"{place}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, str | int | float | None):
        return value
    raise InputError(f"{place}: a {type(value).__name__} like this cannot be saved without a pickle")


def _unpacked(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, dict):
        return tensors[value["$tensor"]] if "$tensor" in value else {k: _unpacked(v, tensors) for k, v in value.items()}
    return [_unpacked(item, tensors) for item in value] if isinstance(value, list) else value


class Checkpoints(StepCallback):
    """Saves every few steps and at the end, and stops a run that diverges.

    Older checkpoints are deleted only once the newest has given a finite loss. If it does not, it is deleted itself.
    """

    def __init__(self, run: Path, every: int, keep: int, batches_a_step: int) -> None:
        self.run, self.every, self.keep, self.batches_a_step = run, every, keep, batches_a_step
        self.start = last_position(run)
        self.saved_step, self.unproven = self.start.step, len(checkpoints_in(run)) > 1

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if trainer.strategy.broadcast(self.start.step) != self.start.step:
            raise InputError(f"{self.run}: the ranks see different checkpoints; all must share this folder")

    def after_step(self, trainer: Trainer, module: Any) -> None:
        if not (loss := trainer.callback_metrics["loss"]).isfinite():
            self._diverged(trainer, f"the loss is {float(loss)} at step {trainer.global_step}")
        if self.unproven:
            self._prune(trainer)

    def between_steps(self, trainer: Trainer, module: Any, last: bool) -> None:
        if last or trainer.global_step % self.every == 0:
            self.save(trainer, module)
        if last:
            self._prune(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["batches"] = self.start.batches + (trainer.global_step - self.start.step) * self.batches_a_step

    def save(self, trainer: Trainer, module: PartlyFrozenModule) -> None:
        if (step := trainer.global_step) == self.saved_step:
            return
        if not all(unsharded(weight).isfinite().all() for weight in module.trained().values()):
            self._diverged(trainer, f"the weights are not finite after step {step}")
        trainer.save_checkpoint(self.run / "checkpoints" / f"step-{step:06d}", weights_only=False)
        self.saved_step, self.unproven = step, True

    def _prune(self, trainer: Trainer) -> None:
        for old in checkpoints_in(self.run)[: -self.keep]:
            trainer.strategy.remove_checkpoint(old)
        self.unproven = False

    def _diverged(self, trainer: Trainer, cause: str) -> None:
        for newest in checkpoints_in(self.run)[-1:] if self.unproven else []:
            trainer.strategy.remove_checkpoint(newest)
        trainer.strategy.barrier()
        saved = checkpoints_in(self.run)
        kept = f"the last good checkpoint is {saved[-1]}" if saved else "no checkpoint had been saved"
        raise DivergenceError(f"training diverged: {cause}; {kept}. Try a lower optimizer.learning_rate")
