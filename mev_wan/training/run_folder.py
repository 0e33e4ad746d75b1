"""A run's folder: what the run is, its checkpoints, and its result. Nothing in it is pickled."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.files.atomic import PARTIAL, atomic_path, clear_partial
from mev_wan.files.content import first_change
from mev_wan.files.stored import open_tensors, read_stored, save_tensors, write_stored
from mev_wan.models.adapters.settings import CONFIG, WEIGHTS, AdapterConfig, write_adapter

RUN, POSITION, STATE = "run.json", "training.json", "training.safetensors"
FIXED = ("adapter.", "base")  # the keys of a run's identity that `allow_changes` does not cover

logger = logging.getLogger(__name__)


class RunRecord(BaseModel):
    format_version: Literal[1] = 1
    identity: dict[str, Any]  # all that decides the result
    recipe: dict[str, Any]


class Position(BaseModel):
    format_version: Literal[1] = 1
    step: int = 0
    batches: int = 0  # over all ranks
    loss_scaler: dict[str, int | float] = {}  # the state of float16's, and empty in any other precision


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.adapter = path, path / "adapter"

    def check(self, record: RunRecord, allow_changes: bool) -> None:
        """Refuse a folder that holds the work of a different run."""
        if not (self.adapter.exists() or self.checkpoints()):
            return
        if not (self.path / RUN).is_file():
            raise InputError(f"{self.path}: it holds an earlier run; choose another --out")
        earlier = read_stored(self.path / RUN, RunRecord).identity
        changeable = set() if self.adapter.exists() else {key for key in record.identity if not key.startswith(FIXED)}
        allowed = {key: record.identity[key] for key in changeable} if allow_changes else {}
        if key := first_change(earlier | allowed, record.identity):
            hint = ", or pass --allow_changes true to go on with the new value" if key in changeable else ""
            raise InputError(
                f"{self.path}: it holds an earlier run, whose {key} is {earlier.get(key)} and not "
                f"{record.identity.get(key)}; choose another --out{hint}"
            )

    def starting_position(self, record: RunRecord, allow_changes: bool, steps: int) -> Position | None:
        """Where a run of `steps` goes on from, once it is seen to be this folder's. None if it has finished."""
        self.check(record, allow_changes)
        if self.adapter.exists():
            logger.warning("%s: this run has already finished", self.path)
            return None
        if (start := self.position()).step >= steps:
            raise InputError(f"{self.path}: the run is already at step {start.step}, and trainer.max_steps is {steps}")
        return start

    def open(self, record: RunRecord) -> None:
        """Record the run, and clear what a killed one left half-written."""
        clear_partial(self.path, self.path / "checkpoints", self.path / "samples")
        write_stored(self.path / RUN, record)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdigit())
        return sorted(found, key=lambda path: int(path.name[5:]))

    def position(self) -> Position:
        return read_stored(latest[0] / POSITION, Position) if (latest := self.checkpoints()[-1:]) else Position()

    def trained_on(self) -> list[str]:
        """The marks of the videos that the latest checkpoint has seen. The data may have changed since."""
        latest = self.checkpoints()[-1:]
        return (read_stored(latest[0] / CONFIG, AdapterConfig).trained_on or []) if latest else []

    def save(
        self, position: Position, config: AdapterConfig, adapter: dict[str, Tensor], rest: dict[str, Tensor]
    ) -> None:
        with atomic_path(self.path / "checkpoints" / f"step-{position.step:06d}", durable=True) as draft:
            write_adapter(draft, config, adapter)
            write_stored(draft / POSITION, position)
            save_tensors(draft / STATE, rest)

    def load(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        latest = self.checkpoints()[-1]
        try:
            with open_tensors(latest / WEIGHTS) as adapter, open_tensors(latest / STATE) as rest:
                return adapter.get_tensors(), rest.get_tensors()
        except InputError as error:
            raise InputError(f"{error}; delete {latest} to resume from the checkpoint before it") from None

    def remove(self, checkpoint: Path) -> None:
        """Out of sight first, so that a kill never leaves half a checkpoint under its name."""
        with TemporaryDirectory(dir=checkpoint.parent, prefix=PARTIAL) as trash:
            checkpoint.rename(Path(trash, checkpoint.name))
