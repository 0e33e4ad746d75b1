"""How to sample from a model: Wan's own defaults, unless the model's folder or its adapter says otherwise."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from mev_wan.errors import InputError, checked
from mev_wan.models.few_steps import SCHEDULES
from mev_wan.timeline import Timeline, nearest_frame_count

FILENAME = "sampling.json"
MAX_STEPS = 10_000
MAX_TAKE_FRAMES = 1_000_000
MAX_WINDOW = 21  # latent frames, which is all that Wan2.1 was trained on

WindowSize = Annotated[int, Field(ge=5, le=MAX_WINDOW)]  # mev_kernels.window's minimum; importing it would load torch
Sampler = Literal["unipc", "euler", "dpm++", "renoise"]

# Wan's makers never sample with an empty negative prompt. This one names the faults that theirs does.
NEGATIVE_PROMPT = (
    "still image, frozen frame, subtitles, on-screen text, overexposed, washed out, blurry, low quality, "
    "compression artifacts, painting, illustration, deformed hands, extra fingers, distorted face, twisted limbs, "
    "cluttered background, walking backwards"
)
LONG_OPENING, LONG_GAP = 0.2, 0.5  # shares of a timeline with no event, which are worth a remark
PUBLISHED_SHIFT = 3.0  # in the scheduler of Wan's diffusers repos, and not what the makers advise


def _unset(value: object) -> bool:
    return value in (None, "")


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    height: int = Field(default=480, gt=0, le=8192)
    width: int = Field(default=832, gt=0, le=8192)
    num_frames: PositiveInt = 81  # for a plain prompt; a timeline sets its own length
    fps: float = Field(default=16, gt=0, le=1000)
    num_inference_steps: int = Field(default=50, gt=0, le=MAX_STEPS)
    guidance_scale: float = 5.0
    max_sequence_length: int = Field(default=512, gt=1, le=8192)
    guidance_scale_2: float | None = Field(default=None, exclude_if=_unset)  # the low-noise expert's, if it differs
    negative_prompt: str = Field(default="", exclude_if=_unset)
    shift: PositiveFloat | None = Field(default=None, le=1000, exclude_if=_unset)  # None: the scheduler's own
    sampler: Sampler | None = Field(default=None, exclude_if=_unset)
    timesteps: tuple[float, ...] | None = Field(default=None, exclude_if=_unset)  # as they are, with no shift

    @model_validator(mode="after")
    def _timesteps_fit(self) -> Self:
        if self.timesteps is not None:
            if not all(1000 >= now > later for now, later in pairwise([*self.timesteps, 0])):
                raise ValueError("timesteps must fall, from at most 1000 to above 0, such as 1000, 757, 522")
            if max(self.timesteps, default=0) <= 1:
                raise ValueError("timesteps count down from 1000, and these look like sigmas: multiply them by 1000")
            if len(self.timesteps) != self.num_inference_steps:
                raise ValueError(f"{len(self.timesteps)} timesteps are not {self.num_inference_steps} steps")
            if self.sampler not in ("euler", "renoise"):
                raise ValueError(f"explicit timesteps need the euler or renoise sampler, not {self.sampler}")
        return self

    @property
    def pixels(self) -> int:
        return self.num_frames * self.height * self.width

    @property
    def stock_options(self) -> dict[str, Any]:
        """The numbers among these that diffusers' `WanPipeline` takes."""
        return self.model_dump(exclude={"fps", "negative_prompt", "shift", "sampler", "timesteps"})

    def refuse_unused(self, asked: Mapping[str, Any], two_experts: bool) -> None:
        """Refuse a setting that the user has asked for, and that would have no effect."""
        if asked.get("guidance_scale_2") is not None and not two_experts:
            raise InputError(
                "a second guidance scale is for Wan2.2's second expert, and this model has one transformer"
            )
        if asked.get("shift") is not None and self.timesteps:
            fixed = ", ".join(f"{timestep:.4g}" for timestep in self.timesteps)
            raise InputError(f"a shift does not move fixed timesteps ({fixed}): leave it out, or give other timesteps")

    def replace(self, **changes: Any) -> "Sampling":
        """A checked copy with each change that is not None. A new guidance scale is both experts', as in diffusers.

        `sampler` may name a distilled checkpoint's schedule. A new number of steps spreads over the same timesteps.
        """
        changes = {key: value for key, value in changes.items() if value is not None}
        if (name := changes.get("sampler")) in SCHEDULES:
            return self.replace(**SCHEDULES[name].settings).replace(**changes | {"sampler": None})
        if name is not None and name not in get_args(Sampler):
            raise InputError(f"sampler must be one of {', '.join([*get_args(Sampler), *SCHEDULES])}, not {name!r}")
        steps = changes.get("num_inference_steps")
        if "timesteps" in changes:
            changes.setdefault("num_inference_steps", len(changes["timesteps"]))
            changes.setdefault("sampler", "renoise" if self.sampler == "renoise" else "euler")
        elif name in ("unipc", "dpm++"):
            changes["timesteps"] = None
        elif self.timesteps and isinstance(steps, int) and 0 < steps <= MAX_STEPS:
            count = len(self.timesteps)
            spread = np.interp(np.arange(steps) * count / steps, range(count + 1), [*self.timesteps, 0])
            changes["timesteps"] = spread.tolist()
        if "guidance_scale" in changes:
            changes.setdefault("guidance_scale_2", None)
        return checked(Sampling, dict(self) | changes)


class Request(NamedTuple):
    """One video to make."""

    timeline: Timeline
    settings: Sampling
    seed: int
    given: Any = None  # a `Given`, if it starts from a picture or a clip


class SamplingFile(BaseModel):
    format_version: Literal[1] = 1
    sampling: Sampling
    flat: bool = False  # the model takes a timeline as one prompt that lists its events
    base_frames: PositiveInt | None = None  # what the base was trained on, if a merged adapter set `sampling`
    window: WindowSize | None = None  # that a merged adapter was trained with
    given_frames: bool = False  # whether that adapter has learned them


def is_image_model(transformer: Mapping[str, Any]) -> bool:
    """By a transformer's config: Wan's 14B image-to-video models read the picture through extra input channels."""
    return transformer.get("image_dim") is not None or transformer.get("in_channels") != transformer.get("out_channels")


def makers_advice(index: Mapping[str, Any], transformer: Mapping[str, Any], stored_shift: float) -> dict[str, Any]:
    """The settings in Wan's own repositories, for the model with this `model_index.json` and transformer config.

    A shift that someone has changed in the model's scheduler is theirs, and is left alone.
    """
    advice: dict[str, Any] = {"guidance_scale": 6.0, "shift": 8.0}  # Wan2.1's 1.3B
    if transformer.get("image_dim") is not None:  # Wan2.1's image models keep their own repo's shift
        return {"guidance_scale": 5.0, "num_inference_steps": 40, "negative_prompt": NEGATIVE_PROMPT}
    if index.get("boundary_ratio") is not None and is_image_model(transformer):
        advice = {"guidance_scale": 3.5, "shift": 5.0, "num_inference_steps": 40}
    elif index.get("boundary_ratio") is not None:
        advice = {"guidance_scale": 4.0, "guidance_scale_2": 3.0, "shift": 12.0, "num_inference_steps": 40}
    elif index.get("expand_timesteps") or transformer["num_attention_heads"] >= 40:
        advice = {"guidance_scale": 5.0, "shift": 5.0}
    if stored_shift != PUBLISHED_SHIFT:
        del advice["shift"]
    return advice | {"negative_prompt": NEGATIVE_PROMPT}


def shift_of(scheduler_config: Mapping[str, Any], class_name: str) -> float:
    return scheduler_config.get(shift_key(class_name), 1.0)


def shift_key(scheduler_class: str) -> str:
    """UniPC and the flow-matching Euler scheduler name the shift differently."""
    return "shift" if scheduler_class.startswith("FlowMatch") else "flow_shift"


class VideoGrid(NamedTuple):
    """The sizes that a model can take."""

    frame_stride: int
    height_step: int
    width_step: int
    max_positions: int  # along each axis, the length of the transformer's RoPE table

    @classmethod
    def from_configs(cls, vae: dict[str, Any], transformer: dict[str, Any]) -> "VideoGrid":
        """Wan2.1's published VAE config predates the stride keys, so diffusers' defaults stand in."""
        _, rows, columns = transformer["patch_size"]
        stride = vae.get("scale_factor_spatial", 8)
        return cls(
            vae.get("scale_factor_temporal", 4),
            stride * rows,
            stride * columns,
            transformer.get("rope_max_seq_len", 1024),
        )

    def latent_frames(self, num_frames: int) -> int:
        return (num_frames - 1) // self.frame_stride + 1

    def check(self, settings: Sampling, any_length: bool = False) -> None:
        """`any_length` is for a take of which only an excerpt is denoised."""
        for name, step, first in (
            ("height", self.height_step, self.height_step),
            ("width", self.width_step, self.width_step),
            ("num_frames", self.frame_stride, 1),
        ):
            value, last = getattr(settings, name), first + step * (self.max_positions - 1)
            if value > last and not (any_length and name == "num_frames" and value <= MAX_TAKE_FRAMES):
                raise InputError(f"{name} is {value:,}, and this model has positions for at most {last:,}")
            if spare := (value - first) % step:
                form = f"a multiple of {step}" if first == step else f"{step}n+1"
                nearest = " or ".join(str(n) for n in (value - spare, value - spare + step) if n > 0)
                raise InputError(f"{name} must be {form}, such as {nearest}, not {value}")


def frames_for(timelines: Sequence[Timeline], fps: float, grid: VideoGrid, asked: int | None = None) -> int:
    """The length of a batch's videos: what the caller asked for, or else what the timelines take."""
    counts = {nearest_frame_count(t.duration, fps, grid.frame_stride) for t in timelines} if asked is None else {asked}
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
    if brief := [str(n) for n, event in enumerate(timeline.events, 1) if event.duration < min(frame, covered) * 0.99]:
        listed = ", ".join(brief[:8]) + (f" and {len(brief) - 8} more" if len(brief) > 8 else "")
        remarks.append(
            f"{len(brief)} of {len(timeline.events)} events ({listed}) are shorter than a latent frame, {frame:.2g} s, "
            "and may not be seen; lengthen them, or ask for more frames"
        )
    return remarks
