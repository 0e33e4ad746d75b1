"""A folder in which each `clip.mp4` has a `clip.txt` beside it, holding a caption or a timeline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mev_wan.data.annotations.formats.entries import Entry
from mev_wan.data.annotations.takes import Skipped
from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import VIDEO_SUFFIXES, Media, fold_name
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.files import read_caption_or_timeline

TEXT_SUFFIXES = (".txt", ".yaml", ".yml")


def pair_clips(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Each video with the text files named after it: `clip.txt` or `clip.mp4.txt`, in any letter case."""
    texts = defaultdict(list)
    for file in files:
        if file.suffix.lower() in TEXT_SUFFIXES:
            texts[fold_name(str(file.with_suffix("")))].append(file)
    return {
        file: texts[fold_name(str(file))] + texts[fold_name(str(file.with_suffix("")))]
        for file in files
        if file.suffix.lower() in VIDEO_SUFFIXES
    }


def clip_entries(folder: Path, files: Sequence[Path]) -> Iterator[Entry | Skipped]:
    """Lists each video that has no text, and each text that has no video."""
    pairs = pair_clips(files)
    for video, texts in track(pairs.items(), "Reading clips", delay=2):
        name = video.relative_to(folder).as_posix()
        if len(texts) != 1:
            both = " and ".join(text.name for text in texts)
            yield Skipped(name, f"{both} describe it; keep one" if texts else f"it has no {video.stem}.txt beside it")
            continue
        place = texts[0].relative_to(folder).as_posix()
        try:
            timeline = read_caption_or_timeline(texts[0], partial(video_seconds, Media(video)))
        except InputError as error:
            yield Skipped(place, str(error))
            continue
        events = [{"caption": e.caption, "start_time": e.start, "end_time": e.end} for e in timeline.events]
        yield Entry(place, {"uuid": name, "global_prompt": timeline.prompt}, [*events])
    used = {text for texts in pairs.values() for text in texts}
    for file in files:
        if file.suffix.lower() == ".txt" and file not in used:
            yield Skipped(file.relative_to(folder).as_posix(), "it has no video of the same name beside it")
