"""Toy takes on disk, laid out as the MEV release is: nested annotations, and a tar shard of one mp4 an event."""

import json
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mev_wan.data import write_video
from mev_wan.files.atomic import atomic_path, write_text
from mev_wan.progress import track
from mev_wan.toy import world


def write_dataset(root: Path, count: int, seed: int = 0) -> Path:
    """Write `count` takes, none of them held out, and return the annotation file."""
    rng = np.random.default_rng(seed)
    videos = []
    with (
        atomic_path(root / "videos" / "mev-000000.tar") as draft,
        tarfile.open(draft, "w") as shard,
        TemporaryDirectory() as scratch,
    ):
        clip = Path(scratch, "clip.mp4")
        for index in track(range(count), "Writing toy clips"):
            timeline = world.random_timeline(rng)
            frames, uuid, events = world.render(timeline, rng), f"toy-{index:05d}", []
            for number, event in enumerate(timeline.events, 1):
                filename = f"{uuid}_event{number}.mp4"
                write_video(clip, frames[round(event.start * world.FPS) : round(event.end * world.FPS)], world.FPS)
                shard.add(clip, filename)
                times = {"start_time": event.start, "end_time": event.end, "duration": event.duration}
                events.append({"event_id": number, **times, "caption": event.caption, "filename": filename})
            prompt = {"short_caption": timeline.prompt}
            videos.append({"uuid": uuid, "total_events": len(events), "global_prompt": prompt, "events": events})
    annotations = root / "annotations" / "mev.json"
    write_text(annotations, json.dumps({"total_videos": count, "videos": videos}, indent=1))
    return annotations
