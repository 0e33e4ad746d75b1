"""How to sample from a model: Wan's own defaults, unless the model's folder or its adapter says otherwise."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from mev_wan.errors import InputError, describe
from mev_wan.stored import read_stored
from mev_wan.timeline import Timeline, nearest_frame_count

FILENAME = "sampling.json"
MAX_WINDOW = 21  # latent frames, which is all that Wan2.1 was trained on

WindowSize = Annotated[int, Field(ge=5, le=MAX_WINDOW)]  # mev_kernels.window's minimum; importing it would load torch


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    height: int = Field(default=480, gt=0, le=8192)
    width: int = Field(default=832, gt=0, le=8192)
    num_frames: PositiveInt = 81  # for a plain prompt; a timeline sets its own length
    fps: float = Field(default=16, gt=0, le=1000)
    num_inference_steps: int = Field(default=50, gt=0, le=10_000)
    guidance_scale: float = 5.0
    max_sequence_length: int = Field(default=512, gt=1, le=8192)

    @property
    def pixels(self) -> int:
        return self.num_frames * self.height * self.width

    def replace(self, **changes: Any) -> "Sampling":
        """A checked copy with each change that is not None."""
        try:
            return Sampling(**self.model_dump() | {key: value for key, value in changes.items() if value is not None})
        except ValidationError as error:
            raise InputError(describe(error)) from None


class Request(NamedTuple):
    """One video to make."""

    timeline: Timeline
    settings: Sampling
    seed: int
    negative_prompt: str = ""


class SamplingFile(BaseModel):
    format_version: Literal[1] = 1
    sampling: Sampling
    flat: bool = False  # the model takes a timeline as one prompt that lists its events
    base_frames: PositiveInt | None = None  # what the base was trained on, if a merged adapter set `sampling`
    window: WindowSize | None = None  # that a merged adapter was trained with


class _ModelIndex(BaseModel):
    expand_timesteps: bool = False  # a timestep for each token, which of Wan's published models only Wan2.2-5B has


def read_sampling(model_folder: Path) -> SamplingFile:
    path = model_folder / FILENAME
    if path.exists():
        return read_stored(path, SamplingFile)
    is_5b = read_stored(model_folder / "model_index.json", _ModelIndex).expand_timesteps
    return SamplingFile(sampling=Sampling(height=704, width=1280, num_frames=121, fps=24) if is_5b else Sampling())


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

    def check(self, settings: Sampling) -> None:
        for name, step, first in (
            ("height", self.height_step, self.height_step),
            ("width", self.width_step, self.width_step),
            ("num_frames", self.frame_stride, 1),
        ):
            value, last = getattr(settings, name), first + step * (self.max_positions - 1)
            if value > last:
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
