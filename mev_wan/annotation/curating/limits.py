"""The statistical filter's thresholds."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from mev_wan.errors import InputError

if TYPE_CHECKING:
    from mev_wan.annotation.curating.measures import Measures


def _limit(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    min_seconds: float = _limit(2, "the shortest video")
    max_seconds: float = _limit(600, "the longest video")
    min_side: float = _limit(360, "the shorter side, in pixels")
    min_motion: float = _limit(0.005, "speed of the fastest twentieth of the picture, in its widths a second")
    min_sharpness: float = _limit(15, "variance of the Laplacian at 360p")
    min_brightness: float = _limit(25, "mean grey level, 0 to 255")
    max_brightness: float = _limit(230, "mean grey level, 0 to 255")
    max_cuts: float = _limit(0, "a long take has none")

    def __post_init__(self) -> None:
        for name in (limit.name for limit in fields(self)):
            if not getattr(self, name) >= 0:
                raise InputError(f"{name} must be 0 or more, not {getattr(self, name)}")
        for name in ("seconds", "brightness"):
            if getattr(self, f"min_{name}") > getattr(self, f"max_{name}"):
                raise InputError(f"min_{name} is above max_{name}, so no video could pass")

    def length_faults(self, seconds: float) -> dict[str, str]:
        if seconds > self.max_seconds:
            return {"too long": f"{seconds:g} s, over {self.max_seconds:g}"}
        return {"too short": f"{seconds:g} s, under {self.min_seconds:g}"} if seconds < self.min_seconds else {}

    def faults(self, found: "Measures") -> dict[str, str]:
        """Every limit that a video breaks, as a reason and its detail."""
        side, cuts = min(found.height, found.width), ", ".join(f"{cut:g}" for cut in found.cuts)
        checks = {
            "low resolution": (side < self.min_side, f"{side} pixels, under {self.min_side:g}"),
            "static": (found.motion < self.min_motion, f"motion {found.motion:g}, under {self.min_motion:g}"),
            "blurred": (found.sharpness < self.min_sharpness, f"{found.sharpness:g}, under {self.min_sharpness:g}"),
            "dark": (found.brightness < self.min_brightness, f"{found.brightness:g}, under {self.min_brightness:g}"),
            "bright": (found.brightness > self.max_brightness, f"{found.brightness:g}, over {self.max_brightness:g}"),
            "cuts": (len(found.cuts) > self.max_cuts, f"at {cuts} s"),
        }
        return self.length_faults(found.seconds) | {
            reason: detail for reason, (broken, detail) in checks.items() if broken
        }
