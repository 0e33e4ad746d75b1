"""The published distilled checkpoints of Wan, which sample in three or four passes with no guidance."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mev_wan.files.stored import open_tensors


class Schedule(NamedTuple):
    timesteps: tuple[float, ...]  # after any shift
    sampler: str
    pattern: str  # in the names of the checkpoints that were distilled for it

    @property
    def settings(self) -> dict[str, Any]:
        return {"sampler": self.sampler, "timesteps": self.timesteps, "guidance_scale": 1.0}


_QUARTERS_AT_SHIFT_5 = (1000, 937.5, 2500 / 3, 625)
SCHEDULES = {
    "fastwan": Schedule((1000, 757, 522), "renoise", "fastwan"),
    "causvid": Schedule((1000, 757, 522), "renoise", "causvid"),
    "rcm-i2v": Schedule((995.0, 933.8, 852.9, 609.0), "renoise", "turbowan.*(?<!t)i2v"),
    "rcm": Schedule((987.7, 933.8, 852.9, 609.0), "renoise", "(?<![a-z])rcm(?![a-z])|turbowan"),
    "lightx2v": Schedule(_QUARTERS_AT_SHIFT_5, "euler", r"lightx2v|step.?distill|2.?2.lightning|4.?steps?\W?_?lora"),
    "self-forcing": Schedule(_QUARTERS_AT_SHIFT_5, "renoise", "self.?forcing|sfwan"),
    "5b-turbo": Schedule(_QUARTERS_AT_SHIFT_5, "renoise", "5b.turbo"),
}
PIPELINES = {"WanDMDPipeline": "fastwan", "TurboDiffusionPipeline": "rcm", "TurboDiffusionI2VPipeline": "rcm-i2v"}
CAUSAL = "it is a causal Wan, which must be sampled block by block; use a bidirectional one, such as FastWan"
LEAST_SCALE = 0.5  # of a distilled LoRA; people mix weaker ones into ordinary sampling

# A published name says which Wan it is for, and has no words but these, which name methods, models and formats.
_NAMES_A_MODEL = re.compile(r"wan|[ti]2v|\db")
_PUBLISHED_WORDS = re.compile(
    r"(\d|[\W_]|fastwan|causvid|rcm|turbo|lightx2v|lightning|self|forcing|sf|seko|dmd|sid|vsa|fullattn|bidirect|moe|mean"
    r"|wan|ti2v|[ti]2v|flf2v|vace|(?<=\d)[bp]|a(?=14)|[vq](?=\d)|(?<=\d_)k(_[msl])?|high|low|noise|steps?|cfg|distill(ed)?"
    r"|lora|rank|r(?=\d)|average|avg|adaptive|quantile|resized|dynamic|extracted|no.first.block|[bf][fp]16|fp32|fp8|e4m3"
    r"|e5m2|fn|scaled|int8|ema|kj|comfy(ui)?|diffusers|gguf|safetensors)*+"
)
_NAMELESS = re.compile(  # files and folders that the folder above them names
    r"((high|low)_noise|distill|adapter|diffusion_pytorch)_models?|pytorch_lora_weights"
    r"|transformer(_2)?|snapshots|[0-9a-f]{40}"
)


class Distilled(NamedTuple):
    """Weights whose name suggests a schedule."""

    name: str
    schedule: str  # a key of SCHEDULES
    published: bool = True  # False if the name only resembles a published one, which is worth a hint and no more


def schedules_of(weights: Iterable[Distilled | None]) -> list[str]:
    return sorted({each.schedule for each in weights if each and each.published})


def name_of(source: str | Path) -> str:
    """The part of a repo's name or of a path that names the weights."""
    name = next((part for part in reversed(PurePath(source).parts) if not _NAMELESS.fullmatch(PurePath(part).stem)), "")
    return name.rpartition("--")[2] if name.startswith("models--") else name  # the Hub's cache


def recognise(source: str | Path) -> Distilled | None:
    """By the name of a repo, folder or file. A renamed file is known by the title in its header."""
    if source == "nano-turbo":
        return Distilled("nano-turbo", "lightx2v")
    path, names = Path(source), [name_of(source)]
    if path.suffix == ".safetensors" and path.is_file():
        with open_tensors(path, "numpy") as file:
            names.append((file.metadata() or {}).get("modelspec.title", ""))
    found = [
        Distilled(name, key, bool(_NAMES_A_MODEL.search(name.lower()) and _PUBLISHED_WORDS.fullmatch(name.lower())))
        for name in names
        for key, schedule in SCHEDULES.items()
        if re.search(schedule.pattern, name.lower())
    ]
    return max(found, key=lambda distilled: distilled.published, default=None)
