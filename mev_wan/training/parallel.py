"""Spreading a run over processes. It is applied to the model from outside."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.training.recipe import ParallelSettings


def parallelise(transformer: MEVWanTransformer3DModel, settings: ParallelSettings, mesh: DeviceMesh | None) -> None:
    """Neighbouring ranks share a take. Lightning's mesh is nodes × devices, so FSDP2 shards within each node."""
    if settings.context > 1:
        transformer.enable_context_parallel(dist.new_subgroups(settings.context)[0])
    if settings.fsdp:
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)  # times and timesteps stay float32
        for module in (*transformer.blocks, transformer):
            fully_shard(module, mesh=mesh, mp_policy=policy)


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. Every rank must call this for a sharded one."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def laid_out_like(template: Tensor, tensor: Tensor) -> Tensor:
    """A copy of the full `tensor`, on `template`'s device and sharded as it is."""
    tensor = tensor.to(template.device, template.dtype, copy=True)
    if isinstance(template, DTensor):
        return distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None)
    return tensor
