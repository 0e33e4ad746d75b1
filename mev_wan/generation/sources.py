"""What a new video takes over from an earlier one: its record's settings, and its frames."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.errors import InputError
from mev_wan.files.layers import expanded
from mev_wan.generation.record import VideoRecord, record_of, video_path
from mev_wan.timeline import Timeline, nearest_frame_count

_FROM_A_VIDEO = ("video", "redo", "kept")


class Earlier(NamedTuple):
    """The video that a timeline edits, extends or makes again. Either part may be absent."""

    record: VideoRecord | None  # which supplies the settings
    video: Path | None = None  # which supplies frames, unless the record's own source does
    shows: VideoRecord | None = None  # that video's record
    compare: bool = False  # whether whatever differs from it is made again, and not just what `redo` names

    @classmethod
    def of(cls, timeline: Timeline, path: Path, own: VideoRecord | None, options: Mapping[str, Any]) -> "Earlier":
        """`own` is the record at `path`, if that is where the timeline came from."""
        if "from_video" in options and "video" in options:
            raise InputError("give `from_video` to edit a video, or `video` to go on from one, but not both")
        video = options.get("from_video", options.get("video"))
        if video is not None and not isinstance(video, str | Path):
            raise InputError("`video` must be a file here, since the video's record names it")
        if video is not None:
            retake = own is not None and own.given.keys() & {"redo", "kept"} and not own.is_edited(timeline)
            if retake and not options.keys() & {"from_video", "redo"}:  # the same retake, of a video that has moved
                return cls(own)
            video = expanded(video)
            shows = record_of(video := video_path(video) if video.suffix.lower() == ".json" else video)
            if shows is None and "from_video" in options:
                cause = "no record lies beside it to say what it shows" if video.exists() else "no such file"
                raise InputError(f"{video}: {cause}; for any other clip, use `video`, with `redo` for a span")
            return cls(own or shows, video, shows, "from_video" in options)
        if own is None or not ("redo" in options or "video" in own.given):
            return cls(own)
        # A record whose timeline has been edited no longer describes the frames that it copied from its source.
        if "redo" in options or own.is_edited(timeline):
            return cls(own, video_path(path), own, "redo" not in options)
        return cls(own, None, None if own.outline else record_of(Path(own.given["video"])))

    def asked(self, timeline: Timeline, options: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The options, over those that would make the record's video again."""
        dropped: set[str] = set()
        if self.video is not None or options.keys() & {"image", "last_image"}:
            dropped.update(_FROM_A_VIDEO)
        goes_on = self.video is not None and not (self.compare or "redo" in options)  # its pictures are in the clip
        if goes_on or not options.get("keep_pictures", True):
            dropped.update(("image", "last_image", *["reference"] * (not goes_on)))
        asked = {key: value for key, value in recorded.items() if key not in dropped}
        if self.video is not None and self.record is not None:
            before, sampling = self.record.shown, self.record.settings
            if timeline.duration != before.duration:  # a video that was scaled to another length keeps its speed
                scaled = before.frames != nearest_frame_count(before.duration, sampling.fps)
                rate = before.frames / before.duration if scaled else sampling.fps
                asked["num_frames"] = nearest_frame_count(timeline.duration, rate)
            if "redo" in options and "caption" not in options:  # the same noise would give the same frames again
                asked["seed"] = (self.record.seed + 1) % 2**64
        return asked | dict(options) | ({} if self.video is None else {"video": self.video})
