"""Clips for the official VBench tool, which cannot share our environment, and its results read back."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

from pydantic import BaseModel, FiniteFloat, RootModel

from mev_wan.errors import InputError, checked, located, printable
from mev_wan.evaluation.playback import Playback, write_playable
from mev_wan.evaluation.protocol.documents import read_document
from mev_wan.evaluation.protocol.prompts import Asked
from mev_wan.evaluation.quality.measurements import MeasuredEvent, MeasuredVideo, Measurements, blank_entry
from mev_wan.evaluation.results.read import check_unchanged
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track
from mev_wan.timeline import Event, Timeline

LAYOUT, CLIPS, PROMPTS, RESULTS = "layout.json", "clips", "prompts.json", "results"
MIN_FRAMES = 3  # smoothness drops every other frame and interpolates it
# VBench refuses six more on any prompts but its own, and `human_action` takes its answer from the file's name.
PICTURE_DIMENSIONS = (
    *("subject_consistency", "background_consistency", "temporal_flickering", "motion_smoothness"),
    *("dynamic_degree", "aesthetic_quality", "imaging_quality"),
)
PROMPT_DIMENSIONS = ("overall_consistency", "temporal_style")


class _ClipResult(BaseModel):
    video_path: str
    video_results: FiniteFloat  # dynamic_degree's true and false become 1 and 0


_Results = RootModel[dict[str, tuple[object, list[_ClipResult]]]]


def lay_out(videos: Mapping[Path, Asked], out: Path) -> Measurements:
    """Fill the new folder `out` with each video and each event of `MIN_FRAMES` or more. Returns the layout."""
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: it is not empty; choose another `out`")
    layout, prompts = Measurements(settings={}), dict[str, str]()
    with atomic_path(out.resolve()) as draft:
        (draft / CLIPS).mkdir(parents=True)
        for video, asked in track(videos.items(), "Cutting clips"):
            number = len(layout.videos)
            try:
                playback = Playback.open(video)
                prompts |= dict(_write_clips(playback, asked, number, draft / CLIPS))
                layout.videos.append(blank_entry(playback, asked, out))
            except InputError as error:
                layout.failed.append(printable(error))
                for clip in (draft / CLIPS).glob(f"{number:06d}_*"):
                    clip.unlink()
        if not layout.videos:
            raise InputError(f"no video can be used. The first: {layout.failed[0]}")
        dimensions = [*PICTURE_DIMENSIONS, *(PROMPT_DIMENSIONS if all(prompts.values()) else ())]
        layout.settings = {"clips": list(prompts), "dimensions": dimensions}
        (draft / PROMPTS).write_text(json.dumps(prompts, indent=1), encoding="ascii")  # VBench reads it in any locale
        write_stored(draft / LAYOUT, layout)
    return layout


def command(layout: Measurements, out: Path) -> str:
    """VBench passes its arguments through a shell unquoted, so paths are plain ones, and the dimensions one word."""
    paths = ["--videos_path", CLIPS, "--prompt_file", PROMPTS, "--output_path", RESULTS]
    words = ["vbench", "evaluate", "--mode", "custom_input", *paths, "--dimension"]
    return f"cd {shlex.quote(str(out.resolve()))} && {shlex.join([*words, ' '.join(layout.settings['dimensions'])])}"


def read_back(out: Path) -> Measurements:
    """All runs under `out`, the latest winning. A clip that a dimension left out is listed in `failed`."""
    measured = read_stored(out / LAYOUT, Measurements)
    check_unchanged({(out / one.video).resolve(): one.video_hash for one in measured.videos}, "`mev-wan vbench layout`")
    units: dict[str, MeasuredVideo | MeasuredEvent] = {}
    for number, video in enumerate(measured.videos):
        units[_name(number, 0)] = video
        units |= {_name(number, n): event for n, event in enumerate(video.events, 1)}
    if not (files := sorted((out / RESULTS).glob("*_eval_results.json"))):  # their names hold the time
        raise InputError(f"{out / RESULTS}: holds no *_eval_results.json; run VBench first")
    dimensions: dict[str, None] = {}
    for file in files:
        with located(file):
            document = read_document(file)
            with located("not VBench's results"):
                results = checked(_Results, document).root
            for dimension, (_, clips) in results.items():
                dimensions[dimension] = None
                scale = 100 if dimension == "imaging_quality" else 1  # VBench divides only its mean
                for clip in clips:
                    if (name := PureWindowsPath(clip.video_path).name) not in units:
                        raise InputError(f"{dimension}: {name} is not one of the clips laid out here")
                    units[name].scores[f"vbench_{dimension}"] = clip.video_results / scale
    for name in filter(units.__contains__, measured.settings.get("clips", ())):
        if lacking := [dimension for dimension in dimensions if f"vbench_{dimension}" not in units[name].scores]:
            measured.failed.append(f"{CLIPS}/{name}: VBench gave no {', '.join(lacking)}")
    measured.settings = {"dimensions": list(dimensions), "files": [file.name for file in files]}
    return measured


def _name(video: int, event: int) -> str:
    return f"{video:06d}_{f'event{event}' if event else 'whole'}.mp4"


def _write_clips(playback: Playback, asked: Asked, number: int, folder: Path) -> Iterator[tuple[str, str]]:
    """Yields each clip's name and prompt."""
    if playback.num_frames < MIN_FRAMES:
        raise InputError(f"{playback.path}: has under {MIN_FRAMES} frames")
    write_playable(playback.path, folder / _name(number, 0))
    told = [Event(event.caption, n, n + 1) for n, event in enumerate(asked.events) if event.caption.strip()]
    yield _name(number, 0), Timeline(asked.prompt, told).flat_prompt() if told else asked.prompt
    for n, event in enumerate(asked.events, 1):
        first, stop = playback.stretch(event.start, event.end)
        if stop - first >= MIN_FRAMES:
            playback.write(folder / _name(number, n), first, stop)
            yield _name(number, n), event.caption
