"""The videos of prompt records: planning them under their official names, and matching a folder's to their records."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from mev_wan.data.video.media import videos_in
from mev_wan.errors import InputError, located, printable
from mev_wan.evaluation.protocol.documents import read_document, validated
from mev_wan.evaluation.protocol.prompts import Asked, Prompt, Target
from mev_wan.evaluation.protocol.records import Identity, Record, Seed, VariantId
from mev_wan.generation.plan import Planner, VideoJob
from mev_wan.generation.record import SEEN_IN_TRAINING
from mev_wan.timeline.fields import as_mapping
from mev_wan.timeline.files import parse_timeline

UNMATCHED = "unmatched.json"

logger = logging.getLogger(__name__)


class VideoKeys(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """The official keys of the `.json` beside a video."""

    uuid: str
    event_range: str | None = None
    prompt_variant_id: VariantId
    prompt_variant_name: str | None = None
    seed: Seed


class Match(NamedTuple):
    video: Path
    record: Record
    seed: int


class Unmatched(BaseModel):
    format_version: Literal[1] = 1
    videos_with_no_record: list[str] = []  # each with the cause
    records_with_no_video: list[str] = []  # a record that names its seeds needs a video for each


def plan_videos(prompts: Iterable[tuple[Prompt, int]], out: Path, options: Mapping[str, Any]) -> list[VideoJob]:
    """A job for each prompt and seed. All have one length: the model's, unless `options` give `num_frames`."""
    planner, jobs = Planner.of(options), []
    adapter, defaults = planner.model.adapter, planner.model.defaults
    frames = options.get("num_frames", defaults.num_frames)
    for prompt, seed in prompts:
        identity = prompt.record.identity(seed)
        extra = {key: value for key, value in identity._asdict().items() if key != "seed"}  # `asked` gives the seed
        if adapter and adapter.was_trained_on(*prompt.sources):
            extra[SEEN_IN_TRAINING] = True
        target, place = out / f"{identity.stem}.mp4", f"record {prompt.record.id}"
        asked = {**options, "num_frames": frames, "seed": seed, "extra": extra}
        jobs.append(planner.job(prompt.timeline(frames / defaults.fps), target, place, asked))
    return jobs


def match_videos(folder: Path, records: Sequence[Record], required: bool = False) -> tuple[list[Match], Unmatched]:
    """Looks at any depth. A sidecar wins over the video's name. `required` refuses a folder in which none matches."""
    matches, unmatched = match_files(videos_in(folder), records)
    if required and not matches:
        raise InputError(f"no video belongs to a record. The first: {unmatched.videos_with_no_record[0]}")
    return matches, unmatched


def match_files(videos: Iterable[Path], records: Sequence[Record]) -> tuple[list[Match], Unmatched]:
    by_prompt: dict[tuple[str, int], dict[str, Record]] = defaultdict(dict)
    for record in records:
        by_prompt[record.uuid, record.prompt_variant_id][record.event_range] = record
    matches: dict[tuple[str, int], Match] = {}
    unmatched = Unmatched()
    for video in videos:
        try:
            keys = _identify(video)
            record = _record(keys, by_prompt[keys.uuid, keys.prompt_variant_id])
        except InputError as error:
            unmatched.videos_with_no_record.append(printable(f"{video}: {error}"))
            continue
        if (other := matches.setdefault((record.key, keys.seed), Match(video, record, keys.seed)).video) != video:
            raise InputError(f"{other} and {video} are for the same record and seed; judge one method at a time")
    covered = {key for key, _ in matches}
    for record in records:
        absent = [f"{record.id}, seed {seed}" for seed in record.seeds if (record.key, seed) not in matches]
        unmatched.records_with_no_video += absent if record.seeds or record.key in covered else [record.id]
    return list(matches.values()), unmatched


def _identify(video: Path) -> VideoKeys:
    """The sidecar's keys. The video's name fills in those that are absent, unless it has another uuid."""
    identity = Identity.from_stem(video.stem)
    named = identity._asdict() if identity else {}
    if (sidecar := video.with_suffix(".json")).is_file():
        with located(sidecar.name):
            try:
                content = read_document(sidecar)
                given = as_mapping(content, "uuid") if isinstance(content, dict) else {}
            except InputError as error:
                if not identity:
                    raise
                logger.warning("%s: %s. The video's name is used", sidecar, error)
                given = {}
            if (uuid := given.get("uuid")) is not None:  # without one, the file belongs to another tool
                stated = {key: given[key] for key in VideoKeys.model_fields if given.get(key) is not None}
                return validated(VideoKeys, named | stated if uuid == named.get("uuid") else stated)
    if not identity:
        raise InputError("its name is not UUID_eI-eJ_vNN_NAME_seedNNNN, and no .json beside it gives a uuid")
    return VideoKeys.model_construct(**named)


def _record(keys: VideoKeys, by_range: dict[str, Record]) -> Record:
    if not keys.event_range and len(by_range) == 1:
        return next(iter(by_range.values()))
    if keys.event_range not in by_range:
        wanted = f"uuid {keys.uuid}, event_range {keys.event_range or '(not given)'}, variant {keys.prompt_variant_id}"
        raise InputError(f"no one record has {wanted}")
    return by_range[keys.event_range]


def videos_with_events(files: Iterable[Path], known: Mapping[Path, Asked]) -> dict[Path, Asked]:
    """What each video was asked to show. `known` is by resolved path, and must agree with any sidecar."""
    videos = {}
    for video in files:
        if asked := known.get(video.resolve()):
            check_sidecar(video, asked)
        videos[video] = asked or _from_sidecar(video)[0]
    return videos


def check_sidecar(video: Path, asked: Asked) -> Mapping[str, Any]:
    """Refuse a video that was generated from another timeline. Returns its sidecar's keys."""
    try:
        made, fields = _from_sidecar(video)
    except InputError:  # another tool's file
        return {}
    if cause := made.difference(asked):
        raise InputError(
            f"{video}: the .json beside it says that it was generated for another prompt: {cause}. Use the records "
            "and shares that it was generated with, or generate it again"
        )
    return fields


def _from_sidecar(video: Path) -> tuple[Asked, Mapping[str, Any]]:
    for sidecar in filter(os.path.isfile, (video.parent / f"{name}.json" for name in (video.name, video.stem))):
        with located(sidecar):
            content = read_document(sidecar)
            fields = as_mapping(content, "timeline") if isinstance(content, dict) else {}
            if "timeline" in fields:
                with located("timeline"):
                    timeline = parse_timeline(fields["timeline"]).scaled_to(1.0)
                events = tuple(Target(event.caption, event.start, event.end) for event in timeline.events)
                return Asked(timeline.prompt, events), fields
    return Asked(), {}
