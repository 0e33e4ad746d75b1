"""Context parallelism, as in DeepSpeed-Ulysses: each rank holds a slice of the tokens, and for self-attention trades it
for all the tokens of some of the heads. Slices may be uneven and may start in mid-frame."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor


class Shard(NamedTuple):
    """This rank's slice of the sequence."""

    group: dist.ProcessGroup
    rank: int
    sizes: tuple[int, ...]  # of every rank's slice
    tokens_per_frame: int

    @classmethod
    def of(cls, group: dist.ProcessGroup, tokens: int, frames: int) -> "Shard":
        ranks = group.size()
        sizes = tuple(tokens // ranks + (rank < tokens % ranks) for rank in range(ranks))
        return cls(group, group.rank(), sizes, tokens // frames)

    @property
    def offset(self) -> int:
        return sum(self.sizes[: self.rank])

    def cut(self, x: Tensor) -> Tensor:
        """This rank's part of x [B,N,…]. x may have a row for each frame, and one row for all tokens stays."""
        if x.shape[1] == 1:
            return x
        tokens = torch.arange(self.offset, self.offset + self.sizes[self.rank], device=x.device)
        return x[:, tokens // (sum(self.sizes) // x.shape[1])]

    def gather(self, x: Tensor) -> Tensor:
        """[B,n,C] to [B,N,C] on every rank. Backwards it sums, which the ranks' average of gradients then undoes."""
        return self.to_heads(x[:, :, None].expand(-1, -1, len(self.sizes), -1))[:, :, 0]

    def to_heads(self, x: Tensor) -> Tensor:
        """[B,n,H,d] to [B,N,H/ranks,d]."""
        rows = rearrange(x, "b n (r h) d -> (r n) b h d", r=len(self.sizes))
        return self._exchange(rows, list(self.sizes), self._own).transpose(0, 1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        rows = self._exchange(x.transpose(0, 1), self._own, list(self.sizes))
        return rearrange(rows, "(r n) b h d -> b n (r h) d", r=len(self.sizes))

    @property
    def _own(self) -> list[int]:
        return [self.sizes[self.rank]] * len(self.sizes)

    def _exchange(self, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        return wait_tensor(all_to_all_single_autograd(rows.contiguous(), received, sent, self.group))
