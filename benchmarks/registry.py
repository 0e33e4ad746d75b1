"""Every case, by the name that `--only` takes."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.trial import Trial

if TYPE_CHECKING:
    from benchmarks.contest import Contest
    from benchmarks.rig import Rig


class Case(NamedTuple):
    title: str
    source: str  # in benchmarks.cases, imported when it runs: one library that fails to load then costs one case
    sized_by: tuple[str, ...] = ("video",)  # which of "video", "events" and "layers" matter

    def load(self) -> Callable[[Trial, "Rig"], "Contest"]:
        return resolve_name(f"benchmarks.cases.{self.source}")


_WHOLE_MODEL = ("video", "events", "layers")

FUSIONS = {
    "modulated_norm": Case("LayerNorm + modulation", "fusions:modulated_norm"),
    "gated_residual": Case("Gated residual", "fusions:gated_residual"),
    "residual_norm": Case("Residual + LayerNorm", "fusions:residual_norm"),
    "rms_norm_rope": Case("RMSNorm + 3D RoPE", "fusions:rms_norm_rope"),
}
CASES = {
    "op": Case("Event attention", "op:contest", ("video", "events")),
    "layer": Case("The event layer", "layer:contest"),
    **FUSIONS,
    "self_attention": Case("Self-attention by back end", "self_attention:contest"),
    "forward": Case("A forward without events", "denoising:forward", ("video", "layers")),
    "guided_step": Case("A guided denoising step", "denoising:guided_step", _WHOLE_MODEL),
    "binding": Case("A guided step without an adapter", "denoising:binding", _WHOLE_MODEL),
    "window": Case("Windowed self-attention", "window:contest"),
    "long_step": Case("A guided step of a long take", "denoising:long_step", _WHOLE_MODEL),
    "growth": Case("A guided step at ten times the length", "denoising:growth", _WHOLE_MODEL),
    "fast": Case("A step of the fast preset", "generate:fast", _WHOLE_MODEL),
    "lora_step": Case("A LoRA training step", "lora_step:contest", _WHOLE_MODEL),
    "generate": Case("Generating a video", "generate:contest", _WHOLE_MODEL),
    "startup": Case("Start-up", "startup:contest", ()),
}


def size_label(trial: Trial) -> str:
    parts = {
        "video": f"{trial.height}×{trial.width}×{trial.frames}",
        "events": f"{trial.events} events",
        "layers": f"{trial.layers} layer{'s' * (trial.layers != 1)}",
    }
    words = [parts[key] for key in CASES[trial.case].sized_by] + ["with backward"] * trial.backward
    return ", ".join(words) or "a new process"


def trial_label(trial: Trial) -> str:
    return f"{trial.case}: {size_label(trial)}{', compiling' * trial.compiled}"
