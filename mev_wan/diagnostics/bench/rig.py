"""Where a run computes, how wide its models are, and how its results name the machine."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from mev_wan.diagnostics.bench.results import Machine
from mev_wan.runtime import working_dtype

LIBRARIES = ("mev-wan", "diffusers", "transformers", "peft", "xformers")


@dataclass(frozen=True)
class Widths:
    """Wan 1.3B's by default, with its UMT5-XXL text encoder and its VAE."""

    heads: int = 12
    head_dim: int = 128
    ffn: int = 8960
    text: int = 4096
    text_ffn: int = 10240
    text_heads: int = 64
    vae: int = 96

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Rig:
    device: torch.device
    widths: Widths
    precision: torch.dtype | None = None  # by default, the one that the commands use on this device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"  # ROCm too

    @property
    def dtype(self) -> torch.dtype:
        return self.precision or working_dtype(self.device)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


def describe_machine(rig: Rig) -> Machine:
    """The hardware and the libraries, with nothing that identifies their owner."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with suppress(ImportError):
        import triton  # its distribution has another name on ROCm

        versions["triton"] = triton.__version__
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)

    gpu = None
    if rig.on_gpu:
        card = torch.cuda.get_device_properties(rig.device)
        architecture = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        gpu = f"{card.name} ({architecture}, {card.total_memory / 2**30:.0f} GiB)"
        versions["HIP" if torch.version.hip else "CUDA"] = str(torch.version.hip or torch.version.cuda)
    system = f"{platform.system()} {platform.machine()}"
    return Machine(cpu=_cpu_name(), threads=torch.get_num_threads(), gpu=gpu, system=system, versions=versions)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
