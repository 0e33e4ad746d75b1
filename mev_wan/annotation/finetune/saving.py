"""A segmenter's checkpoints and its finished folder, on the supervisor that the adapter's runs use."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from mev_wan.annotation.finetune.module import SegmenterTuning
from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import open_tensors, save_tensors, write_stored
from mev_wan.training.parallel import laid_out_like, whole
from mev_wan.training.run_folder import POSITION, STATE, RunFolder
from mev_wan.training.state import MOMENTS, fresh_state
from mev_wan.training.supervisor import Monitor, Supervisor
from mev_wan.vlm.local.folder import BUDGET_FILE, TEXT_FILES, FrameBudget


class SegmenterFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.model = self.adapter = path / "model"  # `adapter` is what the base class calls a run's result


class SegmenterSupervisor(Supervisor):
    """Stops on signals and on divergence as its base does, but keeps a language model and no adapter."""

    def __init__(self, folder: SegmenterFolder, base: Path, batches_a_step: int, monitors: Sequence[Monitor]) -> None:
        super().__init__(folder, None, None, batches_a_step, monitors)  # type: ignore[arg-type]
        self.base, self.result = base, folder.model

    def _take_state(self, module: Any, optimizer: torch.optim.Optimizer) -> None:
        self.state: Any = _State(module, optimizer)
        if self.position.step:
            self.state.restore(self.folder.checkpoints()[-1])

    def _save(self, trainer: Trainer, finished: bool) -> None:
        module = self.state.module
        if not all(whole(weight).isfinite().all() for weight in module.trained().values()):
            self._diverged(trainer, f"the weights are not finite after step {self.position.step}")
        tensors = _on_first_rank(trainer, _untied(module.network) if finished else self.state.tensors())
        if trainer.is_global_zero and finished:
            self._save_model(module, tensors)
        elif trainer.is_global_zero:
            with atomic_path(self.folder.path / "checkpoints" / f"step-{self.position.step:06d}", True) as draft:
                write_stored(draft / POSITION, self._saved_position(trainer))
                save_tensors(draft / STATE, tensors)
        self.unproven = True
        trainer.strategy.barrier()

    def _save_model(self, module: SegmenterTuning, tensors: dict[str, Tensor]) -> None:
        """The base's own tokenizer and processor files go along, since `Chat` holds only part of them."""
        with atomic_path(self.result, durable=True) as draft:
            draft.mkdir()
            for path in (path for pattern in TEXT_FILES for path in self.base.glob(pattern)):
                if not path.name.endswith(".index.json"):
                    shutil.copyfile(path, draft / path.name)
            module.network.save_pretrained(draft, state_dict=tensors)
            data = module.recipe.data
            write_stored(draft / BUDGET_FILE, FrameBudget(max_frames=data.max_frames, max_side=data.max_side))
            for weights in draft.glob("*.safetensors"):  # safetensors makes them private, whatever the umask
                shutil.copymode(draft / BUDGET_FILE, weights)


class _State:
    """The trained weights and Adam's moments. They pass one at a time, as together they may not fit a rank."""

    def __init__(self, module: SegmenterTuning, optimizer: torch.optim.Optimizer) -> None:
        self.module, self.optimizer = module, optimizer

    def update_average(self, step: int) -> None:
        """The segmenter keeps no moving average."""

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{key}/{name}": tensor
            for name, weight in self.module.trained().items()
            for key, tensor in {"weight": weight, **(self.optimizer.state.get(weight) or fresh_state(weight))}.items()
        }

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        try:
            with open_tensors(checkpoint / STATE) as file:
                for name, weight in self.module.trained().items():
                    weight.copy_(laid_out_like(weight, file.get_tensor(f"weight/{name}")))
                    state = {key: laid_out_like(weight, file.get_tensor(f"{key}/{name}")) for key in MOMENTS}
                    device = weight.device if self.optimizer.defaults["fused"] else "cpu"
                    self.optimizer.state[weight] = state | {
                        "step": file.get_tensor(f"step/{name}").to(device, copy=True)
                    }
        except InputError as error:
            raise InputError(f"{error}; delete {checkpoint} to resume from the checkpoint before it") from None


def _untied(network: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    first_names = dict(network.named_parameters()) | dict(network.named_buffers())
    return {name: tensor for name, tensor in network.state_dict().items() if name in first_names}


def _on_first_rank(trainer: Trainer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Every rank takes part in each gather, and only one keeps it."""
    gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in gathered if trainer.is_global_zero}
