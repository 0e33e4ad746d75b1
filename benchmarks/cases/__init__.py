"""Every case of the suite, by the name that `--only` takes. Those that `mev-wan bench` lacks are in this folder."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from mev_wan.diagnostics.bench.results import Trial

if TYPE_CHECKING:
    from mev_wan.diagnostics.bench.contest import Contest
    from mev_wan.diagnostics.bench.rig import Rig


class SuiteCase(NamedTuple):
    title: str
    source: str  # imported when it runs, so that a library which fails to load costs only its own case
    sized_by: tuple[str, ...] = ("video",)  # which of "video", "events" and "layers" matter

    def contest(self, trial: Trial, rig: "Rig") -> "Contest":
        return resolve_name(self.source)(trial, rig)


_BENCH, _SUITE = "mev_wan.diagnostics.bench", "benchmarks.cases"
_WHOLE_MODEL = ("video", "events", "layers")

FUSIONS = {
    "modulated_norm": SuiteCase("LayerNorm + modulation", f"{_SUITE}.fusions:modulated_norm"),
    "gated_residual": SuiteCase("Gated residual", f"{_SUITE}.fusions:gated_residual"),
    "residual_norm": SuiteCase("Residual + LayerNorm", f"{_SUITE}.fusions:residual_norm"),
    "rms_norm_rope": SuiteCase("RMSNorm + 3D RoPE", f"{_SUITE}.fusions:rms_norm_rope"),
}
CASES = {
    "op": SuiteCase("Event attention", f"{_BENCH}.op:contest", ("video", "events")),
    "layer": SuiteCase("The event layer, by its number of events", f"{_SUITE}.attention:layer_by_events"),
    "layer_call": SuiteCase("The event layer, by how it is called", f"{_BENCH}.layer:contest", ("video", "events")),
    **FUSIONS,
    "self_attention": SuiteCase("Self-attention by back end", f"{_SUITE}.attention:self_attention"),
    "forward": SuiteCase("A forward without events", f"{_SUITE}.model:forward", ("video", "layers")),
    "guided_step": SuiteCase("A guided denoising step", f"{_BENCH}.steps:guided_step", _WHOLE_MODEL),
    "binding": SuiteCase("A guided step without an adapter", f"{_SUITE}.model:binding", _WHOLE_MODEL),
    "window": SuiteCase("Windowed self-attention", f"{_SUITE}.attention:window"),
    "long_step": SuiteCase("A guided step of a long take", f"{_SUITE}.model:long_step", _WHOLE_MODEL),
    "growth": SuiteCase("A guided step at ten times the length", f"{_SUITE}.model:growth", _WHOLE_MODEL),
    "fast": SuiteCase("A step of the fast preset", f"{_SUITE}.model:fast", _WHOLE_MODEL),
    "lora_step": SuiteCase("A LoRA training step", f"{_BENCH}.steps:lora_step", _WHOLE_MODEL),
    "decode": SuiteCase("Decoding", f"{_SUITE}.vae:decode"),
    "encode": SuiteCase("Encoding", f"{_SUITE}.vae:encode"),
    "generate": SuiteCase("Generating a video", f"{_BENCH}.video:contest", _WHOLE_MODEL),
    "startup": SuiteCase("Start-up", f"{_SUITE}.startup:contest", ()),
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
