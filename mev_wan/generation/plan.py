"""Which videos to make, with which model. All of it is checked from small files, with no torch and no weights."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from mev_wan.data.video.media import find_media
from mev_wan.data.video.read import describe_video
from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError, located
from mev_wan.files.content import Sources, hash_file
from mev_wan.files.layers import expanded
from mev_wan.generation.edits import Outline, kept_frames
from mev_wan.generation.options import FOR_LOADING, Setup, setup_from
from mev_wan.models.adapters.settings import find_adapter, try_bindings
from mev_wan.models.decoder_file import check_decoder_file
from mev_wan.models.given import Given
from mev_wan.models.pieces import gaps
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

    setup: Setup  # which names each file in full
    model: ModelInfo
    sources: Sources  # the hashes of all the weights that a video depends on
    tokenizer: Any  # None if it knows every word

    @classmethod
    def of(cls, options: Mapping[str, Any], recorded: Setup | None = None) -> "Planner":
        """For the options of `generate`, over a record's setup."""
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
        return cls._naming(setup, model, folder, folder.small_tokenizer(), folder.config("vae"))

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
        return cls._naming(setup, model, pipe.folder if known else None, tokenizer, pipe.vae.config)

    @classmethod
    def _naming(cls, setup: Setup, model: ModelInfo, folder: Any, tokenizer: Any, vae: Mapping[str, Any]) -> "Planner":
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
        before: Outline | None = None,
        any_change: bool = False,
    ) -> VideoJob:
        """`asked` holds options of `generate`. `defaults`, such as a record's settings, replace the model's.

        `before` is what the video to start from shows. Frames that no longer fit the timeline are made again, and with
        `any_change`, all of them are if the prompt, the size or a LoRA on the whole video has changed.
        """
        files = {name: str(expanded(file).absolute()) for name, file in Given(**pick(Given, asked)).files.items()}
        references = [str(expanded(name).absolute()) for name in asked.get("reference", ()) if isinstance(name, str)]
        if references and len(references) == len(asked["reference"]):
            asked = {**asked, "reference": references}
        elif asked.get("reference"):
            raise InputError("`reference` must be a file here; a timeline's `references` may be pictures in memory")
        if arrays := pick(Given, asked).keys() - {*files, "redo", "kept", "reference"}:
            raise InputError(f"`{min(arrays)}` must be a file here, since the video's record names it")
        if target.exists() and any(Path(file).exists() and target.samefile(file) for file in files.values()):
            raise InputError(
                f"{target}: the new video is made from it, and its record would need it; choose another `out`"
            )
        asked = {**asked, **files, **pick(Method, dict(self.setup))}
        with located(place):
            captions = {f"event {number}": event.caption for number, event in enumerate(timeline.listed, 1)}
            for part, text in ({"the prompt": timeline.prompt} | captions).items():
                with located(part):
                    check_vocabulary(self.tokenizer, [text])
            sampling = settle(self.model, [timeline], asked, defaults).sampling
            sources = self.sources | _hashes(timeline, files, [*timeline.references, *references], sampling)
            outline = Outline.of(timeline, sampling, self.setup.loras, sources)
            if before is not None and (
                any_change or (before.events, before.pictures) != (outline.events, outline.pictures)
            ):
                new_try = before == outline and "redo" not in asked and asked.get("new_seed")
                whole = any_change and ((before.prompt, before.look) != (outline.prompt, outline.look) or new_try)
                asked["kept"] = () if whole else tuple(kept_frames(before, outline))
            request = plan_request(self.model, [timeline], asked, defaults)
        with located("the negative prompt"):
            check_vocabulary(self.tokenizer, [sampling.negative_prompt])
        remarks = _about_source(request, target, before is not None or "kept" in asked) if "video" in asked else []
        return VideoJob(
            self.setup,
            request,
            asked.get("seed", 0),
            target,
            place,
            asked.get("extra", {}),
            sources,
            outline,
            tuple(remarks),
        )


def _hashes(timeline: Timeline, files: Mapping[str, str], references: list[str], sampling: Sampling) -> Sources:
    """Of the files that a video starts from, by their options, and of those that its timeline names, by their paths."""
    pictures = {name: file for name, file in files.items() if name != "video"}
    pictures |= {keyframe.image: keyframe.image for keyframe in timeline.keyframes}
    pictures |= {f"reference {number}": file for number, file in enumerate(references, 1)}
    for file in pictures.values():
        read_picture(file, sampling.size)  # nothing else may be opened on a timeline's word
    loras = {lora.path: lora.content for lora in event_loras([timeline]).values()}
    return loras | {name: find_media(file).sha256() for name, file in (pictures | dict(files)).items()}


def _about_source(request: Request, target: Path, compared: bool) -> list[str]:
    sampling, video = request.settings.sampling, request.given.video
    source, spans = describe_video(find_media(video)), []
    timeline = request.timelines[0].scaled_to(sampling.num_frames / sampling.fps)
    for gap in gaps(request.kept, sampling.num_frames):
        start, end = gap.start / sampling.fps, gap.stop / sampling.fps
        inside = [
            e.caption
            for e in timeline.events
            if min(e.end, end) - max(e.start, start) > min(e.duration, end - start) / 3
        ]
        spans.append(
            f"{start:.2f}–{end:.2f} s ({textwrap.shorten('; '.join(inside), 100, placeholder='…') or 'no event'})"
        )
    if not request.kept:
        return [f"{target}: making all of it anew, as no frame of {Path(video).name} can be kept"]
    remarks = [f"{target}: making {', '.join(spans) or 'nothing'} anew, and copying the rest from {Path(video).name}"]
    if not compared and (unused := [n for n in request.pictures if any(a <= n < b for a, b, _ in request.kept)]):
        remarks.append(f"the picture at {unused[0] / sampling.fps:.2f} s is not used, as that frame is copied")
    if (source.height, source.width) != sampling.size or source.fps > 1.01 * sampling.fps:
        remarks.append(
            f"{video} is {source.height}×{source.width} at {source.fps:.4g} frames a second, and becomes "
            f"{sampling.height}×{sampling.width} at {sampling.fps:g}; `height` and `width` choose another size"
        )
    return remarks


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
    settings = job.request.denoised
    seen = settings.num_frames if job.setup.self_attention == "dense" else min(settings.num_frames, WINDOW_FRAMES)
    passes = job.request.steps * (2 if settings.guidance_scale > 1 else 1)
    return passes * settings.pixels * (1 + seen * settings.height * settings.width / BREAK_EVEN_PIXELS)
