"""What a new video takes over from an earlier one: its record's settings, and its frames."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.errors import InputError
from mev_wan.generation.edits import Outline, kept_frames
from mev_wan.generation.options import Setup
from mev_wan.generation.plan import Planner, VideoJob, absolute_file
from mev_wan.generation.record import VideoRecord, record_of, video_path
from mev_wan.models.pieces import Kept
from mev_wan.models.sampling import Sampling
from mev_wan.options import pick
from mev_wan.timeline import Timeline, nearest_frame_count


class Earlier(NamedTuple):
    """The video that a timeline edits, extends or makes again, if there is one."""

    record: VideoRecord | None  # supplies the settings
    video: Path | None = None  # supplies frames, in the place of any source that the record names
    video_record: VideoRecord | None = None  # says what those frames show
    compare: bool = False  # whether all that differs from them is made again, and not just what `redo` names

    @classmethod
    def of(cls, timeline: Timeline, path: Path, own: VideoRecord | None, options: Mapping[str, Any]) -> "Earlier":
        """`own` is the record at `path`, if that is where the timeline came from."""
        if "from_video" in options and "video" in options:
            raise InputError("give `from_video` to edit a video, or `video` to go on from one, but not both")
        video = options.get("from_video", options.get("video"))
        if video is not None:
            retake = own is not None and own.given.keys() & {"redo", "kept"} and not own.is_edited(timeline)
            if retake and not options.keys() & {"from_video", "redo"}:  # the same retake, of a video that has moved
                return cls(own)
            video = Path(absolute_file("video", video))
            its_record = record_of(video := video_path(video) if video.suffix.lower() == ".json" else video)
            if its_record is None and "from_video" in options:
                cause = "no record lies beside it to say what it shows" if video.exists() else "no such file"
                raise InputError(f"{video}: {cause}; for any other clip, use `video`, with `redo` for a span")
            if own is None and its_record is not None:  # its extra keys, such as MEV-Eval's, describe another video
                own = VideoRecord.model_construct(**pick(VideoRecord, dict(its_record)))
            return cls(own, video, its_record, "from_video" in options)
        if own is None or not ("redo" in options or "video" in own.given):
            return cls(own)
        # A record whose timeline has been edited no longer describes the frames that it copied from its source.
        if "redo" in options or own.is_edited(timeline):
            return cls(own, video_path(path), own, "redo" not in options)
        return cls(own, None, None if own.outline else record_of(Path(own.given["video"])))

    def job(
        self, planner: Planner, timeline: Timeline, target: Path, place: str, options: Mapping[str, Any]
    ) -> VideoJob:
        """The job that makes `timeline` from this video."""
        if self.record is None:
            return planner.job(timeline, target, place, {**options} | ({"video": self.video} if self.video else {}))
        asked, defaults = self._asked(self.record, planner, timeline, options), self.record.defaults(planner)
        new_try = "seeds" in options or asked["seed"] != self.record.seed
        new_try |= dict(defaults.replace(**pick(Sampling, options))) != dict(defaults)
        new_try |= any(getattr(planner.setup, key) != getattr(self.record.setup, key) for key in pick(Setup, options))
        keep = None
        if self.video_record and (self.compare or "redo" in asked):
            keep = partial(self._kept, self.video_record.shown, new_try and "redo" not in asked)
        job = planner.job(timeline, target, place, asked, defaults, keep)
        self.record.check_unchanged(job, options, is_edit=self.video is not None)
        return job

    def _kept(self, old: Outline, new_try: bool, new: Outline) -> tuple[Kept, ...] | None:
        """The frames to copy, or None if `redo` alone decides. A `new_try` of an unchanged timeline copies none."""
        if self.compare and ((old.prompt, old.look) != (new.prompt, new.look) or (new_try and old == new)):
            return ()
        is_changed = (old.events, old.pictures) != (new.events, new.pictures)
        return tuple(kept_frames(old, new)) if self.compare or is_changed else None

    def _asked(
        self, record: VideoRecord, planner: Planner, timeline: Timeline, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The options, over those that would make the record's video again."""
        dropped: set[str] = set()
        if self.video is not None or options.keys() & {"image", "last_image"}:
            dropped |= {"video", "redo", "kept"}
        if self.video is not None and not (self.compare or "redo" in options):  # a clip to go on from has its pictures
            dropped |= {"image", "last_image"}
        if not options.get("keep_pictures", True):
            dropped |= {"image", "last_image", "reference"}
        asked = {key: value for key, value in record.asked(planner).items() if key not in dropped}
        if self.video is None:
            return asked | dict(options)
        old, fps = record.shown, record.settings.fps
        if timeline.duration != old.duration:  # a video that was scaled to another length keeps its speed
            scaled = old.frames != nearest_frame_count(old.duration, fps)
            asked["num_frames"] = nearest_frame_count(timeline.duration, old.frames / old.duration if scaled else fps)
        if "redo" in options and "caption" not in options:  # the same noise would give the same frames again
            asked["seed"] = (record.seed + 1) % 2**64
        return asked | dict(options) | {"video": self.video}
