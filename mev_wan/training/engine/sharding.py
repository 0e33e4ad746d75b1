"""FSDP2, with the same checkpoints as any other strategy: unsharded tensors, written by rank 0."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


class ShardedStrategy(ModelParallelStrategy):
    """Lightning's strategy skips the `CheckpointIO` and writes pickles, so this uses the base class's methods."""

    lightning_restore_optimizer = True
    optimizer_state = Strategy.optimizer_state
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return get_model_state_dict(self.model, options=StateDictOptions(ignore_frozen_params=True))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, gathered(checkpoint, self.is_global_zero), filepath)


def shard(model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh | None) -> None:
    """Lightning has a mesh only under FSDP2. It is nodes × devices, so weights are sharded within each node."""
    if mesh is not None and not isinstance(model, FSDPModule):
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)  # times and timesteps stay float32
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def unsharded(tensor: Tensor) -> Tensor:
    """The full tensor. Every rank must call this for a sharded one."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def gathered(tree: Any, keep: bool) -> Any:
    """The tree with its tensors unsharded, on the CPU. Every rank must call this; without `keep` it gets Nones."""

    def gather(tensor: Tensor) -> Tensor | None:
        full = unsharded(tensor)
        return full.cpu() if keep else None

    return apply_to_collection(tree, Tensor, gather)


def sharded_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a full tensor that has a value for each of a sharded weight's. Any other is unchanged."""
    if not isinstance(weight, DTensor) or tensor.shape != weight.shape:
        return tensor
    return distribute_tensor(tensor.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
