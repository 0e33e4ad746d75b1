"""Which videos to make, with which model. All of it is checked from small files, with no torch and no weights."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from mev_wan.data.video.media import find_media
from mev_wan.data.video.read import describe_video
from mev_wan.data.video.stills import check_picture
from mev_wan.errors import InputError, located
from mev_wan.files.content import Sources, hash_file
from mev_wan.files.layers import expanded
from mev_wan.generation.edits import Outline
from mev_wan.generation.options import FOR_LOADING, Setup, setup_from
from mev_wan.models.adapters.settings import find_adapter, try_bindings
from mev_wan.models.decoder_file import check_decoder_file
from mev_wan.models.pieces import Kept, gaps
from mev_wan.models.request import Request, event_loras, plan_request
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import Method, ModelInfo, settle
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.options import pick
from mev_wan.timeline import Timeline

IN_MEMORY = "(a pipeline put together in Python)"  # the model of a record that no files can make again
WINDOW_FRAMES = 81
# Attention over this many keys costs as much as the rest of a token's pass through Wan 1.3B.
BREAK_EVEN_PIXELS = 81 * 480 * 832 * 0.4


class VideoJob(NamedTuple):
    setup: Setup
    request: Request
    seed: int
    target: Path  # the mp4
    place: str  # where the timeline came from, for messages
    extra: Mapping[str, Any]  # more top-level keys for the record
    made_from: Sources  # the hashes of the model, the adapter, the LoRAs and the files that it starts from
    outline: Outline
    remarks: tuple[str, ...]  # what is made again, and what its source loses
    replace: bool = False  # whether a video at `target` may be replaced


class Planner(NamedTuple):
    """A checked setup, which plans the videos to make with it."""

    setup: Setup  # with absolute paths
    model: ModelInfo
    sources: Sources  # the hashes of all the weights that a video depends on
    tokenizer: Any  # None if it knows every word

    @classmethod
    def of(cls, options: Mapping[str, Any], recorded: Setup | None = None) -> "Planner":
        """The planner for the options of `generate`. What they leave out comes from the `recorded` setup."""
        if "pipeline" in options:
            return cls._of_pipeline(options["pipeline"], options, recorded)
        setup = setup_from(options, recorded)
        if setup.model == IN_MEMORY:
            raise InputError("this video was made with a pipeline that no files describe: give `model` again")
        folder, adapter = setup.model_folder(), None
        if (name := setup.adapter or ("none" if setup.flat or setup.binding else folder.adapter) or "none") != "none":
            path, adapter = find_adapter(name)
            adapter.check_shape(path, folder.name, dict(folder.info.transformer), setup.allow_other_base)
        loras = [lora.found() for lora in setup.loras]
        model = replace(folder.info, adapter=adapter, loras=loras, sparse_attention=folder.sparse_attention())
        if any(lora.low_noise for lora in model.loras) and not model.two_experts:
            raise InputError(f"`lora_2` is for Wan2.2's second expert, and {model.name} has one transformer")
        return cls._hashed(setup, model, folder, folder.small_tokenizer(), folder.config("vae"))

    @classmethod
    def _of_pipeline(cls, pipe: Any, options: Mapping[str, Any], recorded: Setup | None) -> "Planner":
        if fixed := sorted(options.keys() & FOR_LOADING):
            raise InputError(
                f"`{fixed[0]}` is for loading a model, and this pipeline is loaded: set it on the pipeline"
            )
        model, dtype = pipe.info, str(pipe.experts[0].dtype).removeprefix("torch.")
        method: dict[str, Any] = pick(Method, dict(recorded or {}) | dict(options)) | {"dtype": dtype}
        setup = Setup(model=IN_MEMORY, allow_other_base=model.adapter is not None, **method)
        # A LoRA that peft was given directly, like an adapter that was made here, has no file.
        known = all(getattr(expert, "peft_config", {}).keys() <= expert.style_loras.keys() for expert in pipe.experts)
        known &= all(lora.path for lora in model.loras) and (model.adapter is None or bool(model.adapter.source))
        local = pipe.folder is not None and pipe.folder.hub_options is None  # the Hub would be asked at every call
        tokenizer = pipe.folder.small_tokenizer() if local else None
        return cls._hashed(setup, model, pipe.folder if known else None, tokenizer, pipe.vae.config)

    @classmethod
    def _hashed(cls, setup: Setup, model: ModelInfo, folder: Any, tokenizer: Any, vae: Mapping[str, Any]) -> "Planner":
        adapter, content = (model.adapter and model.adapter.source) or ("none", None)
        try_bindings(setup.binding)
        if setup.flat and content:
            raise InputError("`flat` is the baseline without an adapter: leave out `adapter`")
        names = {"model": folder.name, **{part: str(file) for part, file in folder.files.items()}} if folder else {}
        setup = setup.model_copy(update=names | {"adapter": adapter, "loras": tuple(model.loras)})
        sources = (folder.sources if folder else {"model": uuid4().hex}) | ({"adapter": content} if content else {})
        sources |= {f"LoRA {n}": lora.content for n, lora in enumerate(model.loras, 1)}
        if setup.decoder is not None:
            check_decoder_file(Path(setup.decoder), vae)
            sources["decoder"] = hash_file(Path(setup.decoder))
        return cls(setup, model, sources, tokenizer)

    def job(
        self,
        timeline: Timeline,
        target: Path,
        place: str,
        asked: Mapping[str, Any],
        defaults: Sampling | None = None,
        keep: Callable[[Outline], tuple[Kept, ...] | None] | None = None,
    ) -> VideoJob:
        """`asked` holds options of `generate`. `defaults`, such as a record's settings, replace the model's.

        For an edit, `keep` takes the new video's outline and returns the frames to copy from the earlier video.
        """
        files = {name: absolute_file(name, asked[name]) for name in ("image", "last_image", "video") if name in asked}
        references = [absolute_file("reference", picture) for picture in asked.get("reference", ())]
        asked = {**asked, **files, **pick(Method, dict(self.setup))} | ({"reference": references} if references else {})
        with located(place):
            captions = {f"event {number}": event.caption for number, event in enumerate(timeline.listed, 1)}
            for part, text in ({"the prompt": timeline.prompt} | captions).items():
                with located(part):
                    check_vocabulary(self.tokenizer, [text])
            sampling = settle(self.model, [timeline], asked, defaults).sampling
            sources = self.sources | _hashes(timeline, files, references)
            outline = Outline.of(timeline, sampling, self.setup.loras, sources)
            if keep and (kept := keep(outline)) is not None:
                asked["kept"] = kept
            request = plan_request(self.model, [timeline], asked, defaults)
        with located("the negative prompt"):
            check_vocabulary(self.tokenizer, [sampling.negative_prompt])
        seed, extra = asked.get("seed", 0), asked.get("extra", {})
        remarks = _about_source(request, target, keep is not None or "kept" in asked) if "video" in asked else []
        return VideoJob(self.setup, request, seed, target, place, extra, sources, outline, tuple(remarks))


def absolute_file(option: str, file: Any) -> str:
    if not isinstance(file, str | Path):
        raise InputError(f"`{option}` must be a file here, since the video's record names it")
    return str(expanded(file).absolute())


def _hashes(timeline: Timeline, files: Mapping[str, str], references: list[str]) -> Sources:
    """The hashes of the files that options name, by option, and of those that the timeline names, by path."""
    pictures = {name: file for name, file in files.items() if name != "video"}
    pictures |= {file: file for file in (*(keyframe.image for keyframe in timeline.keyframes), *timeline.references)}
    pictures |= {f"reference {number}": file for number, file in enumerate(references, 1)}
    for file in pictures.values():
        check_picture(file)  # a stranger's timeline must not get any other kind of file hashed
    loras = {lora.path: lora.content for lora in event_loras([timeline]).values()}
    return loras | {name: find_media(file).sha256() for name, file in (pictures | dict(files)).items()}


def _about_source(request: Request, target: Path, compared: bool) -> list[str]:
    """Lines that say which seconds will be made, which pictures go unused, and what the source video loses."""
    sampling, video, spans = request.settings.sampling, Path(request.given.video), []
    if not request.kept:
        return [f"{target}: making all of it anew, as no frame of {video.name} can be kept"]
    events = request.timelines[0].scaled_to(sampling.num_frames / sampling.fps).events
    for gap in gaps(request.kept, sampling.num_frames):
        start, end = gap.start / sampling.fps, gap.stop / sampling.fps
        inside = (e.caption for e in events if min(e.end, end) - max(e.start, start) > min(e.duration, end - start) / 3)
        captions = textwrap.shorten("; ".join(inside), 100, placeholder="…")
        spans.append(f"{start:.2f}–{end:.2f} s ({captions or 'no event'})")
    work = f"making {', '.join(spans)} anew, and copying the rest" if spans else "copying every frame"
    remarks = [f"{target}: {work} from {video.name}"]
    if not compared and (unused := [n for n in request.pictures if any(a <= n < b for a, b, _ in request.kept)]):
        remarks.append(f"the frame at {unused[0] / sampling.fps:.2f} s is copied, so its picture does not change it")
    source = describe_video(find_media(video))
    if (source.height, source.width) != sampling.size or source.fps > 1.01 * sampling.fps:
        remarks.append(
            f"{video} is {source.height}×{source.width} at {source.fps:.4g} frames a second, and becomes "
            f"{sampling.height}×{sampling.width} at {sampling.fps:g}; `height` and `width` choose another size"
        )
    return remarks


def check_targets(targets: Iterable[tuple[Path, str]]) -> None:
    """Refuse two timelines that would be written to one file. Each target comes with its timeline's place."""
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
    settings = job.request.denoised
    seen = settings.num_frames if job.setup.self_attention == "dense" else min(settings.num_frames, WINDOW_FRAMES)
    passes = job.request.steps * (2 if settings.guidance_scale > 1 else 1)
    return passes * settings.pixels * (1 + seen * settings.height * settings.width / BREAK_EVEN_PIXELS)
