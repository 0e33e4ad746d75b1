"""Where a call's settings get their values. `settle` decides them all, for the commands and for the pipeline.

From weakest to strongest: Wan's defaults, its authors' recommendations, the model's `sampling.json`, the adapter, a
distilled checkpoint's schedule, what was set on a pipeline, a distilled LoRA's schedule, a record, and the call itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict

from mev_wan.errors import InputError
from mev_wan.files.layers import expanded
from mev_wan.models.few_steps import SCHEDULES, Distilled, schedules_of
from mev_wan.models.sampling import BindingName, Sampling, SamplingFile, VideoGrid, frames_for, recommended_settings
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.options import option, pick
from mev_wan.timeline import Timeline

if TYPE_CHECKING:
    from mev_wan.models.adapters.settings import AdapterConfig, StyleLora

LEARNED = {"window", "given_frames", "keyframes"}  # the fields that `SamplingFile` shares with an adapter's design


def _unless_none(value: Any) -> Any:
    """The word "none" turns off what a record would supply."""
    return None if value == "none" else value


def _file(value: Any) -> Any:
    """Links stay unresolved: a tiny decoder is known by its name, which a blob in the Hub's cache has lost."""
    return str(expanded(value).absolute()) if isinstance(value, str | Path) else value


class Method(BaseModel):
    """How a video is computed, apart from its sampler."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    flat: bool = option(False, "the baseline: all events in one prompt, with no adapter")
    binding: Annotated[BindingName | None, BeforeValidator(_unless_none)] = option(
        None, "such as prompt-relay, with no adapter", "NAME[(KEY=VALUE)]|none"
    )
    self_attention: Literal["auto", "dense", "windowed"] = option(
        "auto", "auto: the model's own, and past the trained length, pieces or else a window"
    )
    preset: Literal["exact", "fast"] = option("exact", "fast: a narrower window, and a step cache")
    vae_tiling: bool = option(False, "decode in tiles, in less memory")
    quantise: Annotated[Literal["fp8"] | None, BeforeValidator(_unless_none)] = option(
        None, "the blocks' products in float8, on a card that has it", "fp8|none"
    )
    decoder: Annotated[str | None, BeforeValidator(_file), BeforeValidator(_unless_none)] = option(
        None, "a tiny decoder in the place of the VAE's: taew2_1 or taew2_2", "FILE|none"
    )


@dataclass(frozen=True)
class ModelInfo:
    """All that a model, its adapter and its LoRAs say about sampling. It holds no weights."""

    name: str
    index: Mapping[str, Any]  # the pipeline's config
    transformer: Mapping[str, Any]  # the transformer's
    grid: VideoGrid
    stored: SamplingFile  # the model's `sampling.json`, or else Wan's defaults
    recommended: Mapping[str, Any]  # for timelines alone, so that a plain prompt gives diffusers' result
    scheduler_shift: float  # in the model's own scheduler config
    checkpoints: Sequence[Distilled | None] = ()  # for each expert
    loras: Sequence["StyleLora"] = ()
    adapter: "AdapterConfig | None" = None
    chosen: Mapping[str, Any] = field(default_factory=dict)  # set on a pipeline's `sampling`, or on its scheduler
    sparse_attention: str | None = None  # "vsa" or "sla", if the weights were trained with one

    @classmethod
    def of(cls, name: str, configs: Sequence[Any], shift: float, stored: SamplingFile | None = None) -> "ModelInfo":
        """For the configs of a pipeline, its transformer and its VAE, with its scheduler's shift."""
        index, transformer, vae = configs
        if stored is None:  # of Wan's published models, only Wan2.2-5B has `expand_timesteps`
            of_5b = Sampling(height=704, width=1280, num_frames=121, fps=24)
            stored = SamplingFile(sampling=of_5b if index.get("expand_timesteps") else Sampling())
        stated = stored.sampling.model_fields_set  # a file that sets the guidance is a complete recipe
        usual = {} if "guidance_scale" in stated else recommended_settings(name, index, transformer, shift)
        recommended = {key: value for key, value in usual.items() if key not in stated}
        return cls(name, index, transformer, VideoGrid.from_configs(vae, transformer), stored, recommended, shift)

    def within_vocabulary(self, tokenizer: Any) -> "ModelInfo":
        """Without the recommended negative prompt, if the model does not know its words."""
        try:
            check_vocabulary(tokenizer, [self.recommended.get("negative_prompt", "")])
        except InputError:
            return replace(self, recommended={k: v for k, v in self.recommended.items() if k != "negative_prompt"})
        return self

    @property
    def two_experts(self) -> bool:
        return self.index.get("boundary_ratio") is not None

    @property
    def is_distilled(self) -> bool:
        return bool(self.stored.sampling.timesteps) or bool(schedules_of(self.checkpoints))

    @property
    def distilled_for(self) -> list[str]:
        """The schedules of the checkpoints and the LoRAs, and any timesteps that `sampling.json` fixes."""
        stored = [f"{timestep:g}" for timestep in self.stored.sampling.timesteps or ()]
        return schedules_of([*self.checkpoints, *(lora.schedule for lora in self.loras)]) + stored

    @property
    def sampling(self) -> Sampling:
        """The defaults for a timeline, before any distilled LoRA's schedule. A pipeline and an adapter keep these."""
        stored = self.stored.sampling
        sampling = (self.adapter and self.adapter.sampling) or stored.replace(**self.recommended)
        if stored.timesteps:
            sampling = sampling.replace(**stored.model_dump(include={"sampler", "timesteps", "guidance_scale"}))
        return _with_schedule(sampling, self.checkpoints).model_copy(update=self.chosen)

    @property
    def defaults(self) -> Sampling:
        """The defaults for a timeline, with any distilled LoRA's schedule."""
        return _with_schedule(self.sampling, [lora.schedule for lora in self.loras])

    @property
    def shift(self) -> float:
        """The scheduler's shift, for settings that give none."""
        return self.chosen.get("shift") or (self.adapter and self.adapter.flow_shift) or self.scheduler_shift

    @property
    def learned(self) -> SamplingFile:
        """What the weights were trained for: by the adapter's design, or else as stored for a merged adapter."""
        if self.adapter is None:
            return self.stored
        design = self.adapter.design
        return self.stored.model_copy(
            update=design.model_dump(include=LEARNED) | {"flat": design.event_preset == "flat"}
        )

    @property
    def trained_frames(self) -> int:
        """How many latent frames self-attention has learned to read at once."""
        return self.learned.window or self.grid.latent_frames(max(self.stored.trained_length, self.sampling.num_frames))


class Settings(NamedTuple):
    sampling: Sampling  # with its shift and its length
    method: Method
    remarks: tuple[str, ...]  # what was chosen for the user, who should hear of it


def settle(
    model: ModelInfo, timelines: Sequence[Timeline], asked: Mapping[str, Any], defaults: Sampling | None = None
) -> Settings:
    """The settings for these timelines, or for plain prompts if there are none.

    `asked` holds what the caller gave for fields of `Sampling` and `Method`. `defaults`, such as a record's,
    take the place of the model's.
    """
    remarks: tuple[str, ...] = ()
    if defaults is None:
        defaults = (model if timelines else replace(model, recommended={})).defaults
        remarks = () if asked.keys() & {"sampler", "timesteps"} else _check_schedule(model)
    sampling = defaults.replace(shift=defaults.shift or model.shift).replace(**pick(Sampling, asked))
    if timelines:
        frames = frames_for(timelines, sampling.fps, model.grid.frame_stride, asked.get("num_frames"))
        sampling = sampling.replace(num_frames=frames)
    if "guidance_scale_2" in asked and not model.two_experts:
        raise InputError("a second guidance scale is for Wan2.2's second expert, and this model has one transformer")
    if asked.get("guidance_scale_2", 0) > 1 >= sampling.guidance_scale:
        raise InputError("a second guidance scale needs a first one above 1, since that turns guidance on")
    if "shift" in asked and sampling.timesteps:
        fixed = ", ".join(f"{timestep:.4g}" for timestep in sampling.timesteps)
        raise InputError(f"a shift does not move fixed timesteps ({fixed}): leave it out, or give other timesteps")
    model.grid.check(sampling, any_length=True)

    method = Method.model_validate(pick(Method, asked) | {"flat": asked.get("flat") or model.learned.flat})
    if method.binding and (method.flat or model.adapter):
        raise InputError("`binding` is for a timeline with no adapter, so it goes with neither `flat` nor `adapter`")
    return Settings(sampling, method, remarks)


def _with_schedule(sampling: Sampling, distilled: Sequence[Distilled | None]) -> Sampling:
    return sampling.replace(sampler=next((each.schedule for each in distilled if each and each.published), None))


def _check_schedule(model: ModelInfo) -> tuple[str, ...]:
    """A line for each name that has chosen the steps, or that seems as if it should have."""
    named = [each for each in (*(lora.schedule for lora in model.loras), *model.checkpoints) if each]
    hints = tuple(
        f"{name} is named like a distilled checkpoint, but not like a published one, so it does not choose the steps. "
        f'If it is one, pass `sampler="{schedule}"`'
        for name, schedule, published in named
        if not published
    )
    if (chosen := next((each for each in named if each.published), None)) is None:
        return hints
    by_expert = [*enumerate(model.checkpoints), *((lora.low_noise, lora.schedule) for lora in model.loras)]
    if model.two_experts and len({expert for expert, each in by_expert if each and each.published}) == 1:
        raise InputError(
            f"{chosen.name} distils only one of two experts, and the other cannot take its few steps: "
            "give the other expert its own, with `lora_2` or `transformer_2` for low noise, or choose a `sampler`"
        )
    steps = len(SCHEDULES[chosen.schedule].timesteps)
    return (f"{chosen.name} is distilled, so the default is {chosen.schedule}'s {steps} unguided steps",)
