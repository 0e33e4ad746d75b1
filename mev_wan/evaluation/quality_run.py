"""The built-in quality scores of many videos, whole and event by event."""

from collections.abc import Mapping
from pathlib import Path

from mev_wan.errors import InputError
from mev_wan.evaluation.features import FrameEncoder
from mev_wan.evaluation.measurements import MeasuredEvent, MeasuredVideo, Measurements, relative_name
from mev_wan.evaluation.names import printable
from mev_wan.evaluation.playback import Playback
from mev_wan.evaluation.quality import stretch_scores
from mev_wan.evaluation.video_events import Asked
from mev_wan.files.content import hash_file
from mev_wan.progress import track


def measure_videos(
    videos: Mapping[Path, Asked], encoder: FrameEncoder, out: Path, fps: float | None = None
) -> Measurements:
    """At each video's own rate, or at `fps`. Videos are named as seen from `out`; one that fails is listed."""
    encoder.load()
    measured = Measurements(settings={"encoder": encoder.version, "size": encoder.size, "fps": fps})
    for video, asked in track(videos.items(), "Measuring quality"):
        try:
            playback = Playback.open(video, fps)
            stretches = [playback.stretch(event.start, event.end) for event in asked.events]
            whole, *parts = stretch_scores(playback.frames(), encoder, [(0, None), *stretches])
            if whole is None:
                raise InputError(f"{video}: has one frame, and the scores compare frames")
        except InputError as error:
            measured.failed.append(printable(error))
            continue
        measured.videos.append(entry := blank_entry(playback, asked, out))
        entry.scores = whole
        for event, scores in zip(entry.events, parts, strict=True):
            event.scores = scores or {}
    return measured


def blank_entry(playback: Playback, asked: Asked, out: Path) -> MeasuredVideo:
    seconds = playback.seconds
    events = [
        MeasuredEvent(caption=event.caption, start=round(event.start * seconds, 4), end=round(event.end * seconds, 4))
        for event in asked.events
    ]
    name = relative_name(playback.path, out)
    return MeasuredVideo(video=name, video_hash=hash_file(playback.path), fps=playback.fps, events=events)
