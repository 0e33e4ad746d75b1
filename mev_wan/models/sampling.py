"""A video's size and its sampler's settings, what Wan's authors recommend for them, and what a model can take."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import not_
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from mev_wan.errors import InputError, checked
from mev_wan.models.few_steps import SCHEDULES
from mev_wan.models.samplers import SAMPLERS, TAKE_TIMESTEPS
from mev_wan.options import option
from mev_wan.timeline import Timeline, nearest_frame_count

FILENAME = "sampling.json"
MAX_STEPS = 10_000
MAX_VIDEO_FRAMES = 1_000_000
MIN_WINDOW, MAX_WINDOW = 5, 21  # latent frames: the least that `mev_kernels.window` takes, and all that Wan2.1 has seen

WindowSize = Annotated[int, Field(ge=MIN_WINDOW, le=MAX_WINDOW)]
BindingName = Annotated[str, Field(pattern=r"^[^`|\n\r]+$", max_length=1000)]  # a model card shows it in a table

# Wan's authors never sample with an empty negative prompt. This one lists the same faults as theirs, in our words.
NEGATIVE_PROMPT = (
    "still image, frozen frame, subtitles, on-screen text, overexposed, washed out, blurry, low quality, "
    "compression artifacts, painting, illustration, deformed hands, extra fingers, distorted face, twisted limbs, "
    "cluttered background, walking backwards"
)
LONG_OPENING, LONG_GAP = 0.2, 0.5  # shares of a timeline with no event, which are worth a remark
PUBLISHED_SHIFT = 3.0  # in the scheduler of Wan's diffusers repos, and not what its authors recommend


def _unset(value: object) -> bool:
    return value in (None, "")


def _known_sampler(name: str) -> str:
    if name not in SAMPLERS and name not in SCHEDULES:
        raise ValueError(f"must be one of {', '.join([*SAMPLERS, *SCHEDULES])}")
    return name


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    height: int = option(480, "in pixels", gt=0, le=8192)
    width: int = option(832, "in pixels", gt=0, le=8192)
    num_frames: int = option(81, "4n+1, by default the timeline's length; the timeline is scaled to fill them", gt=0)
    fps: float = Field(default=16, gt=0, le=1000)
    num_inference_steps: int = option(50, "denoising steps", "N", "steps", gt=0, le=MAX_STEPS)
    guidance_scale: float = option(5.0, "the guidance scale; 1 turns guidance off", "SCALE", "guidance")
    max_sequence_length: int = Field(default=512, gt=1, le=8192)
    guidance_scale_2: float | None = option(
        None, "the same for Wan2.2's low-noise expert, if it differs", "SCALE", "guidance_2", exclude_if=_unset
    )
    negative_prompt: str = option("", "what guidance steers away from", "TEXT", exclude_if=_unset)
    shift: float | None = option(None, "how far the steps lean towards high noise", gt=0, le=1000, exclude_if=_unset)
    sampler: Annotated[str, AfterValidator(_known_sampler)] | None = option(
        None, f"{', '.join(SAMPLERS)}, or a distilled schedule: {', '.join(SCHEDULES)}", "NAME", exclude_if=_unset
    )
    timesteps: Annotated[tuple[float, ...] | None, BeforeValidator(_listed)] = option(
        None, "for euler and renoise, used with no shift", "1000,757,522", exclude_if=_unset
    )

    @model_validator(mode="after")
    def _timesteps_fit(self) -> Self:
        if self.sampler in SCHEDULES:  # `replace` puts a schedule's values in the place of its name
            raise ValueError(f"stored settings give a schedule's timesteps, and not its name, {self.sampler}")
        if self.timesteps is not None:
            if not all(1000 >= now > later for now, later in pairwise([*self.timesteps, 0])):
                raise ValueError("timesteps must fall, from at most 1000 to above 0, such as 1000, 757, 522")
            if max(self.timesteps, default=0) <= 1:
                raise ValueError("timesteps count down from 1000, and these look like sigmas: multiply them by 1000")
            if len(self.timesteps) != self.num_inference_steps:
                raise ValueError(f"{len(self.timesteps)} timesteps are not {self.num_inference_steps} steps")
            if self.sampler not in TAKE_TIMESTEPS:
                raise ValueError(f"timesteps need the {' or '.join(TAKE_TIMESTEPS)} sampler, not {self.sampler}")
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def pixels(self) -> int:
        return self.num_frames * self.height * self.width

    def replace(self, **changes: Any) -> "Sampling":
        """A checked copy with each change that is not None. A new guidance scale is both experts', as in diffusers.

        `sampler` may name a distilled checkpoint's schedule. A new number of steps spreads over the same timesteps.
        """
        changes = {key: value for key, value in changes.items() if value is not None}
        if (name := changes.get("sampler")) in SCHEDULES:
            return self.replace(**SCHEDULES[name].settings).replace(**changes | {"sampler": None})
        steps = changes.get("num_inference_steps")
        if "timesteps" in changes:
            changes.setdefault("num_inference_steps", len(changes["timesteps"]))
            changes.setdefault("sampler", self.sampler if self.sampler in TAKE_TIMESTEPS else "euler")
        elif name not in (None, *TAKE_TIMESTEPS):
            changes["timesteps"] = None
        elif self.timesteps and isinstance(steps, int) and 0 < steps <= MAX_STEPS:
            count = len(self.timesteps)
            spread = np.interp(np.arange(steps) * count / steps, range(count + 1), [*self.timesteps, 0])
            changes["timesteps"] = spread.tolist()
        if "guidance_scale" in changes:
            changes.setdefault("guidance_scale_2", None)
        return checked(Sampling, dict(self) | changes)


class SamplingFile(BaseModel):
    format_version: Literal[1, 2] = 2
    sampling: Sampling
    flat: bool = False  # the model takes a timeline as one prompt that lists its events
    base_frames: PositiveInt | None = None  # what the base was trained on, if a merged adapter set `sampling`
    window: WindowSize | None = None  # the window that a merged adapter was trained with
    given_frames: bool = False  # whether that adapter has learned conditioning frames
    keyframes: bool = Field(default=False, exclude_if=not_)  # whether it has learned keyframes

    @property
    def trained_length(self) -> int:
        """The base model's, in frames."""
        return self.base_frames or self.sampling.num_frames


def is_image_model(transformer: Mapping[str, Any]) -> bool:
    """By a transformer's config: Wan's 14B image-to-video models read the picture through extra input channels."""
    return transformer.get("image_dim") is not None or transformer.get("in_channels") != transformer.get("out_channels")


def is_vace(transformer: Mapping[str, Any]) -> bool:
    """By a transformer's config: VACE reads conditioning frames and references through blocks of their own."""
    return bool(transformer.get("vace_layers"))


def recommended_settings(
    name: str, index: Mapping[str, Any], transformer: Mapping[str, Any], stored_shift: float
) -> dict[str, Any]:
    """The settings in Wan's own repositories, for the model with this `model_index.json` and transformer config.

    If the model's scheduler no longer has the published shift, someone chose it, so no shift is recommended.
    """
    settings: dict[str, Any] = {"guidance_scale": 6.0, "shift": 8.0}  # Wan2.1's 1.3B
    at_720p = {"height": 720, "width": 1280}
    if transformer.get("pos_embed_seq_len") is not None:  # FLF2V
        return at_720p | {"guidance_scale": 5.0, "shift": 16.0, "negative_prompt": NEGATIVE_PROMPT}
    if is_vace(transformer) and index.get("boundary_ratio") is None:
        settings = {"guidance_scale": 5.0, "shift": 16.0}
    elif transformer.get("image_dim") is not None:  # the two I2V models differ only in their names and their shifts
        is_720p = "720p" in name.lower() or (stored_shift == 5 and "480p" not in name.lower())
        settings = {"guidance_scale": 5.0, "shift": 3.0, "num_inference_steps": 40}
        settings |= at_720p | {"shift": 5.0} if is_720p else {}
    elif index.get("boundary_ratio") is not None and is_image_model(transformer):
        settings = {"guidance_scale": 3.5, "shift": 5.0, "num_inference_steps": 40}
    elif index.get("boundary_ratio") is not None:
        settings = {"guidance_scale": 4.0, "guidance_scale_2": 3.0, "shift": 12.0, "num_inference_steps": 40}
    elif index.get("expand_timesteps") or transformer.get("num_attention_heads", 0) >= 40:
        settings = {"guidance_scale": 5.0, "shift": 5.0}
    if stored_shift != PUBLISHED_SHIFT:
        del settings["shift"]
    return settings | {"negative_prompt": NEGATIVE_PROMPT}


class VideoGrid(NamedTuple):
    """The sizes that a model can take."""

    frame_stride: int
    height_step: int
    width_step: int
    max_positions: int  # along each axis, the length of the transformer's RoPE table

    @classmethod
    def from_configs(cls, vae: dict[str, Any], transformer: dict[str, Any]) -> "VideoGrid":
        """Wan2.1's published VAE config predates the stride keys, so diffusers' defaults stand in."""
        _, rows, columns = transformer.get("patch_size", (1, 2, 2))
        frame_stride, stride = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
        return cls(frame_stride, stride * rows, stride * columns, transformer.get("rope_max_seq_len", 1024))

    def latent_frames(self, num_frames: int) -> int:
        return (num_frames - 1) // self.frame_stride + 1

    def check(self, settings: Sampling, any_length: bool = False) -> None:
        """`any_length` is for a video that is denoised one excerpt at a time."""
        for name, step, first in (
            ("height", self.height_step, self.height_step),
            ("width", self.width_step, self.width_step),
            ("num_frames", self.frame_stride, 1),
        ):
            value, last = getattr(settings, name), first + step * (self.max_positions - 1)
            if value > last and not (any_length and name == "num_frames" and value <= MAX_VIDEO_FRAMES):
                raise InputError(f"{name} is {value:,}, and this model has positions for at most {last:,}")
            if spare := (value - first) % step:
                form = f"a multiple of {step}" if first == step else f"{step}n+1"
                nearest = " or ".join(str(n) for n in (value - spare, value - spare + step) if n > 0)
                raise InputError(f"{name} must be {form}, such as {nearest}, not {value}")


def frames_for(timelines: Sequence[Timeline], fps: float, stride: int, asked: int | None = None) -> int:
    """The length of a batch's videos: what the caller asked for, or else what the timelines take."""
    counts = {nearest_frame_count(t.duration, fps, stride) for t in timelines} if asked is None else {asked}
    if len(counts) > 1:
        raise InputError(f"these timelines take {sorted(counts)} frames: set num_frames, or make them one at a time")
    (count,) = counts
    if count == 1 and any(len(timeline.events) > 1 for timeline in timelines):
        raise InputError("one frame cannot show several events: lengthen the timeline, or raise num_frames")
    return count


def timing_remarks(timeline: Timeline, settings: Sampling, stride: int) -> list[str]:
    """What this video will not show as its author probably expects. Short gaps and overlaps are ordinary."""
    remarks, covered = [], 0.0
    for event in timeline.events:
        gap = event.start - covered
        if gap > 1 and gap > (LONG_GAP if covered else LONG_OPENING) * timeline.duration:
            advice = "" if covered else "; the video starts at 0 s, so start the first event there to leave that out"
            remarks.append(f"no event plays from {covered:g} s to {event.start:g} s, which may show anything{advice}")
        covered = max(covered, event.end)
    frame = timeline.duration * stride / settings.num_frames  # a latent frame, in the timeline's seconds
    if brief := [str(n) for n, event in enumerate(timeline.listed, 1) if event.duration < min(frame, covered) * 0.99]:
        listed = ", ".join(brief[:8]) + (f" and {len(brief) - 8} more" if len(brief) > 8 else "")
        remarks.append(
            f"{len(brief)} of {len(timeline.events)} events ({listed}) are shorter than a latent frame, {frame:.2g} s, "
            "and may not be seen; lengthen them, or ask for more frames"
        )
    return remarks
