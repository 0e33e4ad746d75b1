"""One run of a recipe in its folder: whether it starts, resumes or has finished, and the call to `Trainer.fit`."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from pydantic import BaseModel, model_validator

from mev_wan.errors import InputError
from mev_wan.files.atomic import clear_partial
from mev_wan.files.content import first_change
from mev_wan.files.locks import locked
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.training.engine.callbacks import Progress
from mev_wan.training.engine.checkpoints import Checkpoints, SafetensorsIO, checkpoints_in, last_position
from mev_wan.training.engine.module import make_optimizer
from mev_wan.training.engine.recipes import RunRecipe
from mev_wan.training.engine.signals import StopAndSave
from mev_wan.training.engine.trainer import make_trainer

RECORD, STEPS = "run.json", "trainer.max_steps"
FIXED = ("adapter.", "base", "init", "optimizer.name")  # `allow_changes` does not cover keys that start with these
_NOTES = (  # Lightning's warnings about things that a run does on purpose
    "LeafSpec|does not have many workers|number of training batches|GPU available|dataloader is not resumable|"
    "no `val_dataloader`|before `optimizer.step"
)

logger = logging.getLogger(__name__)


class RunRecord(BaseModel):
    """`run.json`."""

    format_version: Literal[1, 2, 3] = 3
    began_in_version: int = 3  # of this format
    identity: dict[str, Any]  # all that decides the result
    recipe: dict[str, Any]

    @model_validator(mode="after")
    def _from_version_1(self) -> Self:
        self.began_in_version = min(self.began_in_version, self.format_version)
        return self


def earlier_run(folder: Path) -> RunRecord | None:
    """The record of the run in this folder, if it has saved any work."""
    has_work = checkpoints_in(folder) or any((folder / result).exists() for result in ("adapter", "model"))
    if has_work and not (folder / RECORD).is_file():
        raise InputError(f"{folder}: it holds an earlier run; choose another `out`")
    return read_stored(folder / RECORD, RunRecord) if has_work else None


@contextmanager
def open_run(
    recipe: RunRecipe, result: str, fsdp: bool = False, context: int = 1, unused_weights: bool = False
) -> Iterator["Run"]:
    """Check the recipe's trainer and optimizer, and lock its folder. `context` ranks share each batch."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", f".*({_NOTES})")
        for package in ("pytorch", "fabric"):  # Lightning's adverts and notes on its internals
            notes = logging.getLogger(f"lightning.{package}")
            stack.callback(notes.setLevel, notes.level)
            notes.setLevel(logging.WARNING)
        make_optimizer(recipe.optimizer, {torch.zeros(2, 2): 1, torch.zeros(2): 1})  # a trial, before weights load
        trainer = make_trainer(recipe, fsdp, unused_weights)
        if trainer.world_size % context:
            raise InputError(f"parallel.context, {context}, must divide the {trainer.world_size} processes")
        if trainer.is_global_zero:
            stack.enter_context(locked(recipe.out, "run"))
        yield Run(recipe, trainer, recipe.out / result, trainer.world_size // context * trainer.accumulate_grad_batches)


class Run:
    def __init__(self, recipe: RunRecipe, trainer: Trainer, result: Path, batches_a_step: int) -> None:
        self.recipe, self.trainer, self.result, self.batches_a_step = recipe, trainer, result, batches_a_step
        self.folder, self.start = recipe.out, last_position(recipe.out)
        self.length = trainer.max_steps * trainer.accumulate_grad_batches  # in batches on each rank, from step 0

    def check_early_stopping(self, validation_metric: str | None) -> None:
        """Lightning would find a wrong name only at the first validation, and a lack of validation never."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, EarlyStopping):
                if validation_metric is None or not self.trainer.limit_val_batches:
                    raise InputError("EarlyStopping checks at each validation: set validation.every, and give it data")
                if callback.monitor not in (validation_metric, "loss"):
                    raise InputError(f"EarlyStopping monitors {callback.monitor}; this run logs {validation_metric}")

    def has_steps_left(self, identity: dict[str, Any], unrecorded: Mapping[str, Any] | None = None) -> bool:
        """Whether there is work to do. Refuses a folder that holds a different run.

        `identity` holds the caller's settings that decide the result. `unrecorded` has the values of those that
        earlier versions of `run.json` did not record.
        """
        trainer, settings = self.trainer, self.recipe.model_dump(mode="json")
        identity |= {f"optimizer.{key}": value for key, value in settings["optimizer"].items()} | {
            "seed": self.recipe.seed,
            STEPS: trainer.max_steps,
            "trainer.precision": trainer.precision,
            "trainer.gradient_clip_val": trainer.gradient_clip_val,
            "number of batches a step (devices × accumulation)": self.batches_a_step,
        }
        for name in ("logger", "callbacks"):  # their arguments may hold a service's key
            settings["trainer"].pop(name, None)
        self.record = RunRecord(identity=identity, recipe=settings)
        if (earlier := earlier_run(self.folder)) is None:
            return True
        self.record.began_in_version = earlier.began_in_version
        was = {**(unrecorded or {}), **earlier.identity}
        longer = isinstance(was.get(STEPS), int) and trainer.max_steps > was[STEPS]
        finished = self.result.exists() and not longer
        changeable = set() if finished else {key for key in identity if not key.startswith(FIXED)}
        allowed = changeable if self.recipe.allow_changes else {STEPS} if longer else set()
        if key := first_change(was | {key: identity[key] for key in allowed}, identity):
            hint = ", or pass `allow_changes=true` to go on with the new value" if key in changeable else ""
            raise InputError(
                f"{self.folder}: it holds an earlier run, whose {key} is {was.get(key)} and not "
                f"{identity.get(key)}; choose another `out`{hint}"
            )
        if finished:
            logger.warning("%s: this run has already finished; raise %s to go on", self.folder, STEPS)
        elif self.result.exists() and (self.start.format_version == 1 or not self.start.step):
            raise InputError(
                f"{self.folder}: this run finished without a checkpoint of its last step, so it cannot go on; "
                f"start a new one from {self.result}, with `{'init' if self.result.name == 'adapter' else 'model'}`"
            )
        elif self.start.step > trainer.max_steps:
            raise InputError(f"{self.folder}: the run is at step {self.start.step}, past {STEPS}, {trainer.max_steps}")
        return not finished

    def fit(self, io: SafetensorsIO, callbacks: Sequence[Callback] = (), **data: Any) -> None:
        """Train `io`'s module to the last step, or until a callback such as `EarlyStopping` ends the run."""
        trainer, recipe = self.trainer, self.recipe
        checkpoints = Checkpoints(self.folder, recipe.save_every, recipe.keep_checkpoints, self.batches_a_step)
        stop = StopAndSave(checkpoints)
        progress = Progress(self.start.step, trainer.max_steps, trainer.is_global_zero)
        # The folder must not change until every rank has read it.
        opening = LambdaCallback(on_fit_start=lambda *_: self._open() if trainer.is_global_zero else None)
        trainer.callbacks += [opening, progress, checkpoints, stop, *callbacks]  # type: ignore[attr-defined]
        trainer.strategy.checkpoint_io = io
        with stop.listening():
            trainer.fit(io.module, ckpt_path=next(reversed(checkpoints_in(self.folder)), None), **data)
        if trainer.global_step < trainer.max_steps and trainer.is_global_zero:
            logger.warning("A callback ended the run at step %d of %d", trainer.global_step, trainer.max_steps)

    def _open(self) -> None:
        """Clear what a killed run left half-written, set aside the result of a run that goes on, and record it."""
        clear_partial(self.folder, self.folder / "checkpoints", self.folder / "samples")
        if self.result.exists():
            names = (f"{self.result.name}-step-{self.start.step:06d}{f'-{n}' if n else ''}" for n in count())
            aside = self.result.rename(next(path for name in names if not (path := self.folder / name).exists()))
            logger.warning("The run goes on. Its earlier result is now %s", aside)
        write_stored(self.folder / RECORD, self.record)
