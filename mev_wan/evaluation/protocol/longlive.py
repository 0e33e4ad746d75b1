"""Prompts for LongLive's `interactive_inference.py`, and its videos back under the official names.

Its switch points and its seed are settings of a whole run, so records that share both share a file.
"""

import filecmp
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from mev_wan.errors import InputError, first_line, located
from mev_wan.evaluation.protocol.prompts import Prompt
from mev_wan.evaluation.protocol.records import Identity
from mev_wan.files.atomic import atomic_path, write_text
from mev_wan.files.documents import parse_yaml, read_bytes
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track
from mev_wan.timeline import Timeline
from mev_wan.timeline.fields import as_mapping

MANIFEST = "longlive.json"
MAX_CONFIG_BYTES = 1 << 20
BLOCK, STRIDE = 3, 4  # latent frames that LongLive makes at a time, and pixel frames to a latent frame

_OUTPUT = re.compile(r"rank\d+-(\d+)-0_\w+\.mp4")  # the number is the line's, from 0


class LongLiveExport(BaseModel):
    format_version: Literal[1] = 1
    runs: dict[str, list[Identity]]  # for each line of NAME.jsonl
    timelines: dict[str, dict[str, Any]] = {}  # by the video's name


def export_prompts(
    prompts: Iterable[tuple[Prompt, int]], out: Path, num_frames: int = 81, config: Mapping[str, Any] | None = None
) -> LongLiveExport:
    """For each run of these prompts and seeds, `NAME.jsonl` and `NAME.yaml`: LongLive's `config` with its settings."""
    blocks, rest = divmod(num_frames + STRIDE - 1, BLOCK * STRIDE)
    if rest or blocks < 1:
        raise InputError(f"LongLive makes videos of 12n − 3 frames, such as 81, not {num_frames}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: it exists; choose a new folder")
    runs = defaultdict(list)
    for prompt, seed in prompts:
        runs[seed, switch_points(prompt, blocks)].append(prompt)

    manifest = LongLiveExport(runs={})
    with atomic_path(out.resolve()) as draft:
        draft.mkdir()
        for number, ((seed, switches), group) in enumerate(sorted(runs.items())):
            name = f"run{number:04d}"
            timing = {"switch_frame_indices": switches, "num_output_frames": blocks * BLOCK}
            lines = (json.dumps({"prompts": _segments(prompt), **timing}) for prompt in group)
            (draft / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
            settings = {
                "data_path": str(out.absolute() / f"{name}.jsonl"),
                "output_folder": str(out.absolute() / name),
                **timing,
                "switch_frame_indices": ", ".join(map(str, switches)),
                "seed": seed,
                "num_samples": 1,
                "save_with_index": True,
                "inference_iter": -1,
            }
            (draft / f"{name}.yaml").write_text(yaml.safe_dump({**(config or {}), **settings}), encoding="utf-8")
            manifest.runs[name] = [prompt.record.identity(seed) for prompt in group]
            manifest.timelines |= {one.record.identity(seed).stem: one.timeline(1).to_dict() for one in group}
        write_stored(draft / MANIFEST, manifest)
    return manifest


def read_config(path: Path) -> dict[str, Any]:
    """Numbers and flags keep their YAML types, because LongLive needs them."""
    with located(path):
        as_mapping(parse_yaml(read_bytes(path, MAX_CONFIG_BYTES)), "LongLive's settings")  # checks the limits
        try:
            return yaml.safe_load(path.read_bytes())
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"not plain YAML: {first_line(error)}") from None


def switch_points(prompt: Prompt, blocks: int) -> tuple[int, ...]:
    """In latent frames. LongLive switches only between blocks: each boundary takes the nearest that is free."""
    count, frames = len(prompt.targets), blocks * BLOCK * STRIDE - STRIDE + 1
    if count > blocks:
        raise InputError(f"record {prompt.record.id}: LongLive fits {blocks} events in {frames} frames, not {count}")
    starts = [0]
    for index, target in enumerate(prompt.targets[1:], 1):
        nearest = round((target.start * frames + STRIDE - 1) / (BLOCK * STRIDE))
        starts.append(min(max(nearest, starts[-1] + 1), blocks - (count - index)))
    return tuple(BLOCK * start for start in starts[1:])


def collect_videos(export: Path, out: Path) -> tuple[list[Path], list[str]]:
    """Copy what LongLive made for an export. Returns the videos under `out`, and the lines that have none."""
    copies, absent, manifest = {}, [], read_stored(export / MANIFEST, LongLiveExport)
    for name, identities in manifest.runs.items():
        made: dict[int, Path] = {}
        for file in sorted((export / name).glob("*.mp4")):
            if (line := _OUTPUT.fullmatch(file.name)) and (other := made.setdefault(int(line[1]), file)) != file:
                raise InputError(f"{other} and {file} are for the same line; remove one")
        for index, identity in enumerate(identities):
            if index in made:
                copies[out / f"{identity.stem}.mp4"] = made[index]
            else:
                absent.append(f"{name}.jsonl, line {index + 1}")
    for target, source in copies.items():
        if target.exists() and not filecmp.cmp(source, target, shallow=False):
            raise InputError(f"{target}: it exists, and is not {source}")
    for target, source in track(copies.items(), "Copying", delay=2):
        if not target.exists():
            if timeline := manifest.timelines.get(target.stem):  # lets `evaluate` refuse another prompt
                write_text(target.with_name(f"{target.name}.json"), json.dumps({"timeline": timeline}))
            with atomic_path(target) as draft:
                shutil.copyfile(source, draft)
    return list(copies), absent


def _segments(prompt: Prompt) -> list[str]:
    """LongLive has no global prompt, so each segment repeats it."""
    return [Timeline(prompt.record.global_caption, [event]).flat_prompt() for event in prompt.timeline(1).events]
