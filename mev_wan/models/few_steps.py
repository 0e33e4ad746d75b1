"""The published distilled checkpoints of Wan, which sample in three or four passes with no guidance."""

import re
from pathlib import PurePath
from typing import Any, NamedTuple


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
    "rcm": Schedule((987.7, 933.8, 852.9, 609.0), "renoise", "(?<![a-z])rcm(?![a-z])"),
    "lightx2v": Schedule(
        _QUARTERS_AT_SHIFT_5, "euler", "lightx2v|step.?distill|2.2-lightning|4steps.lora|^nano-turbo$"
    ),
    "self-forcing": Schedule(_QUARTERS_AT_SHIFT_5, "renoise", "self.?forcing"),
}
CAUSAL = "it is a causal Wan, which must be sampled block by block; use a bidirectional one, such as FastWan"
LEAST_SCALE = 0.5  # of a distilled LoRA; people mix weaker ones into ordinary sampling
_NAMELESS = ("high_noise_model", "low_noise_model", "distill_model")  # published files that only their folder names


def recognise(name: object) -> dict[str, Any]:
    """The settings for a repo, folder or file with a distilled checkpoint's name. Empty for any other."""
    path = PurePath(str(name).lower())
    last = path.parent.name if path.stem in _NAMELESS else path.name
    return next((schedule.settings for schedule in SCHEDULES.values() if re.search(schedule.pattern, last)), {})
