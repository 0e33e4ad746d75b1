"""Where a command runs: its device, its dtype, and its rank among the processes of torchrun or srun.

torch is imported only where it is needed, so that a command can find its rank and check its input first.
"""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from mev_wan.errors import DivergenceError, InputError, first_line

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")

_PATIENCE = timedelta(days=1)  # a rank that is done waits for the slowest; one that dies is noticed at once
_ALLOCATION_FAULTS = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc")


def pick_device(name: str | None = None) -> "torch.device":
    """The named device, or else the GPU if there is one. ROCm cards are called "cuda" too."""
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name}: {first_line(error).partition('. ')[0]}") from None


def working_dtype(device: "torch.device") -> "torch.dtype":
    """Half precision on a GPU. Before sm_80, bfloat16 would force attention onto its quadratic-memory path."""
    import torch

    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def device_name(device: "torch.device") -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return exhausted or (isinstance(error, RuntimeError) and any(fault in str(error) for fault in _ALLOCATION_FAULTS))


def in_slurm_shell() -> bool:
    """Whether this was started from an interactive shell, which has a task's variables but runs a command once.

    The two job names are Lightning's rule. A task that srun starts from such a shell inherits them, and is a rank.
    """
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive") or "SLURM_PTY_PORT" in os.environ
    return interactive and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


@dataclass(frozen=True)
class Ranks:
    """The processes that share one job. They exchange only small objects, over gloo."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Ranks":
        # SLURM_NTASKS would also be set for a batch script's single process, which would wait for the rest for ever.
        for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
            if names[0] in os.environ and names[1] in os.environ and (names[0] == "RANK" or not in_slurm_shell()):
                return cls(*(int(os.environ.get(name, 0)) for name in names))
        return cls()

    @contextmanager
    def joined(self) -> Iterator[None]:
        import torch.distributed as dist

        if self.count == 1 or dist.is_initialized():
            yield
            return
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
        if "SLURM_STEP_NODELIST" in os.environ:
            from lightning.fabric.plugins.environments import SLURMEnvironment

            host = host or SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
            # Lightning's rule. Asking it for the port would also write to the environment.
            port = port or str(15000 + int(os.environ.get("SLURM_JOB_ID", "0")[-4:]))
        if not (host and port):
            raise InputError(f"this is one of {self.count} ranks, but MASTER_ADDR and MASTER_PORT are not both set")
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        dist.init_process_group("gloo", address, rank=self.rank, world_size=self.count, timeout=_PATIENCE)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def device(self, name: str | None) -> str | None:
        """A GPU of this rank's own. Where the launcher shows each rank one card, that is the first."""
        if self.count == 1 or name not in (None, "cuda"):
            return name
        import torch

        return f"cuda:{self.local_rank % cards}" if (cards := torch.cuda.device_count()) else name

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def each(self, work: Callable[..., Item], *arguments: Any) -> list[Item]:
        """Every rank's result. If one fails in a way that the user must hear of, all fail with its message."""
        if self.count == 1:
            return [work(*arguments)]
        import torch.distributed as dist

        outcome: Item | Exception
        try:
            outcome = work(*arguments)
        except (InputError, DivergenceError, OSError) as error:
            outcome = error
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, outcome)
        for other in outcomes:
            if isinstance(other, Exception):
                raise other
        return outcomes

    def first(self, work: Callable[..., Item], *arguments: Any) -> Item:
        """Done by rank 0 alone, while the others wait for the result."""
        results: list[Any] = self.each(lambda: work(*arguments) if self.rank == 0 else None)
        return results[0]
