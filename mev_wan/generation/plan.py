"""Which videos to make, with which model. All of it is checked from small files, with no torch and no weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer

from mev_wan.data.video.media import find_media
from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError, checked, located
from mev_wan.files.content import Sources, hash_file, hash_value
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters.settings import SHIPPED, WEIGHTS, AdapterConfig, find_adapter
from mev_wan.models.few_steps import LEAST_SCALE, recognise
from mev_wan.models.folder import ModelFolder, check_transformer_file
from mev_wan.models.given import Given, Splice
from mev_wan.models.sampling import Request, Sampling, VideoGrid, frames_for
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.timeline import Timeline


class StyleLora(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    path: str
    scale: float = 1.0
    low_noise: bool = Field(default=False, exclude_if=not_)  # it goes to Wan2.2's second expert

    @classmethod
    def parse(cls, text: str) -> "StyleLora":
        """`PATH` or `PATH:SCALE`."""
        path, colon, scale = text.rpartition(":")
        if not colon or not path.endswith(".safetensors") or scale.endswith(".safetensors"):
            return cls(path=text)
        try:
            if math.isfinite(float(scale)):
                return cls(path=path, scale=float(scale))
        except ValueError:
            pass
        raise InputError(f"{path}: its scale must be a number such as 0.8, not {scale!r}")

    def found(self) -> "StyleLora":
        """With its absolute path, once the file is seen to be whole."""
        path = Path(self.path).expanduser()
        if path.suffix != ".safetensors" or path.is_dir():
            raise InputError(f"{path}: a LoRA must be a .safetensors file; pickled weights are never loaded")
        with open_tensors(path, "numpy"):
            return self.model_copy(update={"path": str(path.absolute())})


class Setup(BaseModel):
    """All that decides a video, apart from its request."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    transformer: str | None = Field(default=None, exclude_if=not_)  # a file, in the place of the model's own
    adapter: str | None = None  # None is the model folder's own, if it has one; "none" is none
    allow_other_base: bool = False
    flat: bool = False
    loras: tuple[StyleLora, ...] = ()
    self_attention: Literal["auto", "dense", "windowed"] = "auto"
    preset: Literal["exact", "fast"] = "exact"
    vae_tiling: bool = False
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # None suits the device

    def replace(self, **changes: Any) -> "Setup":
        """A copy with each change that is not None."""
        return checked(Setup, dict(self) | {key: value for key, value in changes.items() if value is not None})

    @property
    def lora_schedule(self) -> dict[str, Any]:
        """The few steps of a distilled LoRA among these. Empty if there is none."""
        return next(filter(None, (recognise(lora.path) for lora in self.loras if lora.scale >= LEAST_SCALE)), {})

    def model_folder(self) -> ModelFolder:
        file = Path(self.transformer).expanduser().absolute() if self.transformer else None
        if file is not None:
            check_transformer_file(file)
        return replace(ModelFolder.find(self.model), transformer_file=file)


class Runtime(NamedTuple):
    """Where and how fast it is made."""

    device: str | None = None
    offload: str | None = None  # "none", "text", "model", "group" or "sequential"; None chooses one that fits
    compile: bool = False
    attention_backend: str | None = None
    memory_check: bool = True
    batch: bool = True  # of toy sizes; it changes the rounding of a few pixels
    context_parallel: bool = False  # all ranks make each video together


WINDOW_FRAMES = 81
# Attention over this many keys costs as much as the rest of a token's pass through Wan 1.3B.
BREAK_EVEN_PIXELS = 81 * 480 * 832 * 0.4


class VideoJob(NamedTuple):
    setup: Setup
    request: Request
    target: Path  # the mp4
    place: str  # where the timeline came from, for messages
    extra: Mapping[str, Any]  # more top-level keys for the record
    made_from: Sources  # the hashes of the model, the adapter and the LoRAs
    stored_shift: float  # the adapter's or the scheduler's, which a record with no shift was made with
    denoised_frames: int  # fewer than the video has, if most of it is given
    replace: bool = False  # whether a video at `target` may be replaced

    @property
    def workload(self) -> Sampling:
        return self.request.settings.replace(num_frames=self.denoised_frames)


class Planner:
    """Checks a setup, and then each request for it. `setup` afterwards names the model and its files in full."""

    def __init__(self, setup: Setup) -> None:
        if setup.flat and setup.adapter not in (None, "none"):
            raise InputError("--flat is the baseline without an adapter: leave out --adapter")
        self.model = setup.model_folder()
        self.grid, self.defaults = self.model.grid, self.model.sampling
        self._stored = self.model.stored
        self._index, self._config = self.model.config(""), self.model.config("transformer")
        self.adapter: AdapterConfig | None = None
        adapter = "none" if setup.flat else setup.adapter or self.model.adapter or "none"
        if adapter != "none":
            folder, config = find_adapter(adapter)
            config.check_shape(folder, self.model.name, self._config, setup.allow_other_base)
            self.defaults, self.adapter = config.sampling or self.defaults, config
            named = {path: name for name, path in SHIPPED.items()}.get(folder)
            adapter = named or (folder.resolve() if Path(adapter).expanduser().exists() else adapter)
        self.stored_shift = (self.adapter and self.adapter.flow_shift) or self.model.flow_shift
        loras = tuple(lora.found() for lora in setup.loras)
        self.two_experts = self._index.get("boundary_ratio") is not None
        if any(lora.low_noise for lora in loras) and not self.two_experts:
            raise InputError(f"--lora-2 is for Wan2.2's second expert, and {self.model.name} has one transformer")
        self.schedule = setup.lora_schedule or self.model.schedule
        self.defaults = self.defaults.replace(**self.schedule)
        file = self.model.transformer_file and str(self.model.transformer_file)
        self.setup = setup.replace(model=self.model.name, transformer=file, adapter=str(adapter), loras=loras)

    @property
    def event_preset(self) -> str | None:
        return None if self.adapter is None else self.adapter.design.event_preset

    def job(
        self,
        timeline: Timeline,
        target: Path,
        place: str,
        seed: int = 0,
        negative_prompt: str | None = None,
        extra: Mapping[str, Any] | None = None,
        defaults: Sampling | None = None,
        given: Given | None = None,
        **changes: Any,
    ) -> VideoJob:
        """`changes` are to the fields of `Sampling`, over `defaults` or else the model's and the adapter's."""
        if not 0 <= seed < 2**64:
            raise InputError(f"--seed must be between 0 and 2⁶⁴ − 1, not {seed}")
        defaults = defaults or self.defaults
        defaults = defaults.replace(shift=defaults.shift or self.stored_shift)
        negative_prompt = defaults.negative_prompt if negative_prompt is None else negative_prompt
        with located(place):
            check_vocabulary(self._tokenizer, [timeline.prompt, *(event.caption for event in timeline.events)])
        with located("the negative prompt"):
            if negative_prompt.encode(errors="replace").decode() != negative_prompt:
                raise InputError("it is not UTF-8 text")
            check_vocabulary(self._tokenizer, [negative_prompt])
        given, changes = given or Given(), changes | {"negative_prompt": negative_prompt}
        settings = fit_settings(timeline, place, defaults, self.grid, changes, any_length=given.video is not None)
        settings.refuse_unused(changes, self.two_experts)
        frames = self._check_given(given, timeline, settings)
        files: dict[str, Any] = {name: str(Path(file).expanduser().absolute()) for name, file in given.files.items()}
        sources = self.sources | {name: find_media(file).sha256() for name, file in files.items()}
        request = Request(timeline, settings, seed, given._replace(**files) if files else None)
        return VideoJob(self.setup, request, target, place, extra or {}, sources, self.stored_shift, frames)

    def _check_given(self, given: Given, timeline: Timeline, settings: Sampling) -> int:
        """Returns how many frames are to be denoised."""
        stored, design = self._stored, self.adapter and self.adapter.design
        learned = design.given_frames if design else stored.given_frames
        given.check(self.model.name, self._index, self._config, learned)
        for picture in filter(None, given[:2]):
            read_picture(picture, (settings.height, settings.width))
        if given.video is None:
            return settings.num_frames
        longest = max(stored.base_frames or stored.sampling.num_frames, self.defaults.num_frames)
        trained = (design.window if design else stored.window) or self.grid.latent_frames(longest)
        frames = len(Splice.plan(given, timeline, settings, self.grid.frame_stride, trained).excerpt)
        self.grid.check(settings.replace(num_frames=frames))
        return frames

    @cached_property
    def sources(self) -> Sources:
        """The content of all the weights that a video depends on."""
        found = {"model": self.model.identity()}
        if self.model.transformer_file is not None:
            found["transformer"] = hash_file(self.model.transformer_file)
        if self.adapter is not None:
            folder, _ = find_adapter(str(self.setup.adapter))
            found["adapter"] = hash_value(
                [hash_file(folder / WEIGHTS), self.adapter.design.model_dump(exclude_defaults=True)]
            )
        return found | {f"LoRA {n}": hash_file(Path(lora.path)) for n, lora in enumerate(self.setup.loras, 1)}

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self.model.small_tokenizer()


def fit_settings(
    timeline: Timeline,
    place: str,
    defaults: Sampling,
    grid: VideoGrid,
    changes: Mapping[str, Any],
    any_length: bool = False,
) -> Sampling:
    """The defaults with each change that is not None. Unless one sets it, the length is the timeline's."""
    settings = defaults.replace(**changes)
    grid.check(settings, any_length)
    with located(place):
        settings = settings.replace(num_frames=frames_for([timeline], settings.fps, grid, changes.get("num_frames")))
        grid.check(settings, any_length)
    return settings


def check_targets(targets: Iterable[tuple[Path, str]]) -> None:
    """No two of these files, each given with its source, may be the same."""
    sources: dict[Path, str] = {}
    for target, place in targets:
        if target in sources:
            raise InputError(f"{sources[target]} and {place} would both be written to {target}")
        sources[target] = place


def share(jobs: Sequence[VideoJob], rank: int, count: int) -> list[VideoJob]:
    """This rank's jobs. From the costliest down, each goes to the least loaded rank, on all ranks alike."""
    costs, loads, mine = [_cost(job) for job in jobs], [0.0] * count, []
    for index in sorted(range(len(jobs)), key=lambda index: -costs[index]):
        owner = loads.index(min(loads))
        loads[owner] += costs[index]
        if owner == rank:
            mine.append(index)
    return [jobs[index] for index in sorted(mine)]


def _cost(job: VideoJob) -> float:
    settings = job.workload
    seen = settings.num_frames if job.setup.self_attention == "dense" else min(settings.num_frames, WINDOW_FRAMES)
    passes = settings.num_inference_steps * (2 if settings.guidance_scale > 1 else 1)
    return passes * settings.pixels * (1 + seen * settings.height * settings.width / BREAK_EVEN_PIXELS)
