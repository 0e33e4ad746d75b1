"""Videos to make, checked before any weights load, and shared among processes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from mev_wan.content import Sources, hash_file, hash_value
from mev_wan.errors import InputError
from mev_wan.models.adapter_config import WEIGHTS, AdapterConfig, find_adapter
from mev_wan.models.folder import NANO, ModelFolder
from mev_wan.models.sampling import Request, Sampling, VideoGrid, frames_for
from mev_wan.models.setup import Setup
from mev_wan.models.text import check_vocabulary
from mev_wan.timeline import Timeline
from mev_wan.timeline.fields import located

WINDOW_FRAMES = 81
# Attention over this many keys costs as much as the rest of a token's pass through Wan 1.3B.
BREAK_EVEN_PIXELS = 81 * 480 * 832 * 0.4


class Job(NamedTuple):
    setup: Setup
    request: Request
    target: Path  # the mp4
    place: str  # where the timeline came from, for messages
    extra: Mapping[str, Any]  # more top-level keys for the sidecar
    made_from: Sources  # the hashes of the model, the adapter and the LoRAs
    stored_shift: float  # the adapter's or the scheduler's, which a record with no shift was made with
    replace: bool = False  # whether a video at `target` may be replaced


class Planner:
    """Checks a setup, and then each request for it. `setup` afterwards names the model and its files in full."""

    def __init__(self, setup: Setup) -> None:
        if setup.flat and setup.adapter not in (None, "none"):
            raise InputError("--flat is the baseline without an adapter: leave out --adapter")
        self.model = ModelFolder.find(setup.model)
        self.grid, self.defaults = self.model.grid, self.model.sampling
        self.adapter: AdapterConfig | None = None
        adapter = "none" if setup.flat else setup.adapter or self.model.adapter or "none"
        if adapter != "none":
            folder, config = find_adapter(adapter)
            config.check_shape(folder, self.model.name, self.model.config("transformer"))
            self.defaults, self.adapter = config.sampling, config
            adapter = "nano" if folder == NANO / "adapter" else folder.resolve()
        self.stored_shift = (self.adapter or self.model).flow_shift
        loras = tuple(lora.found() for lora in setup.loras)
        self.setup = setup.replace(model=self.model.name, adapter=str(adapter), loras=loras)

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
        **changes: Any,
    ) -> Job:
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
        settings = fit_settings(timeline, place, defaults, self.grid, changes | {"negative_prompt": negative_prompt})
        return Job(
            self.setup, Request(timeline, settings, seed), target, place, extra or {}, self.sources, self.stored_shift
        )

    @cached_property
    def sources(self) -> Sources:
        """The content of all the weights that a video depends on."""
        found = {"model": self.model.identity()}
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
    timeline: Timeline, place: str, defaults: Sampling, grid: VideoGrid, changes: Mapping[str, Any]
) -> Sampling:
    """The defaults with each change that is not None. Unless one sets it, the length is the timeline's."""
    settings = defaults.replace(**changes)
    grid.check(settings)
    with located(place):
        settings = settings.replace(num_frames=frames_for([timeline], settings.fps, grid, changes.get("num_frames")))
        grid.check(settings)
    return settings


def check_targets(targets: Iterable[tuple[Path, str]]) -> None:
    """No two of these files, each given with its source, may be the same."""
    sources: dict[Path, str] = {}
    for target, place in targets:
        if target in sources:
            raise InputError(f"{sources[target]} and {place} would both be written to {target}")
        sources[target] = place


def share(jobs: Sequence[Job], rank: int, count: int) -> list[Job]:
    """One process's jobs: the dearest first, each to whoever has least. Every process works out the same shares."""
    costs, loads, mine = [_cost(job) for job in jobs], [0.0] * count, []
    for index in sorted(range(len(jobs)), key=lambda index: -costs[index]):
        owner = loads.index(min(loads))
        loads[owner] += costs[index]
        if owner == rank:
            mine.append(index)
    return [jobs[index] for index in sorted(mine)]


def _cost(job: Job) -> float:
    settings = job.request.settings
    seen = settings.num_frames if job.setup.self_attention == "dense" else min(settings.num_frames, WINDOW_FRAMES)
    passes = settings.num_inference_steps * (2 if settings.guidance_scale > 1 else 1)
    return passes * settings.pixels * (1 + seen * settings.height * settings.width / BREAK_EVEN_PIXELS)
