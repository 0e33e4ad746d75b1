"""The studio's folder, which is its only state. Every path from the page or from a record must pass `Folder.file`."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError, located
from mev_wan.files.atomic import PARTIAL
from mev_wan.generation.options import Setup
from mev_wan.generation.record import VideoRecord, check_writable, read_record, record_of
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.timeline import Keyframe, Timeline, read_timelines
from mev_wan.timeline.fields import as_mapping
from mev_wan.timeline.files import MAX_BYTES, parse_timeline


class Folder:
    def __init__(self, root: Path, named: Iterable[str] = ()) -> None:
        """`named` are the files outside it that may be read too."""
        check_writable([root])
        self.root, self.named = root.resolve(), {Path(os.path.normpath(name)) for name in named}

    def file(self, name: str) -> Path:
        """The file, if the studio may read it. A path outside is refused by its text alone, and no link is followed."""
        if (path := Path(os.path.normpath(self.root / name))) in self.named:
            return path
        if not path.is_relative_to(self.root):
            raise InputError(f"{name} is outside the studio's folder, so it is not opened")
        inner = [part for part in (*reversed(path.parents), path) if part.is_relative_to(self.root)]
        if any(map(os.path.islink, inner)) or ".tar::" in name:
            raise InputError(f"{path} leads to another file, which the studio does not follow; copy that file here")
        return path

    def parse(self, document: object) -> Timeline:
        if "timeline" in as_mapping(document, "prompt, events"):  # LTX Director's reader would look for its pictures
            raise InputError("expected a mapping with prompt, events")
        return parse_timeline(document, folder=self.root)

    def timeline(self, document: object) -> Timeline:
        """What the page has sent, if it names only files that the studio may read."""
        return self.parse(document).with_files(
            lambda name: f"{self.file(path := StyleLora.parse(name).path)}{name.removeprefix(path)}"
        )

    def source(self, name: str, loaded: Setup) -> Path:
        """A video to edit. The library opens the weights that its record names, so they are checked here.

        It does not open the record's pictures, as the page sends them in the timeline.
        """
        if record := self._record(video := self.file(name)):
            with located(f"the frames of {name} cannot be reused"):
                self.parse(record.timeline)
                for weights in _weight_files(record.setup) - _weight_files(loaded):
                    if self.file(weights) != Path(weights):
                        raise InputError(f"its record must name {weights} in full")
        return video

    def loras(self) -> list[str]:
        return sorted(map(str, {*self.root.glob("[!.]*.safetensors"), *self.named}))

    def new_video(self) -> Path:
        for lock in self.root.glob(".lock-*"):  # the library would write through a link of that name
            self.file(lock.name)
        numbers = (re.match(r"take-([0-9]{1,9})\b", path.name.lower()) for path in self.root.iterdir())
        return self.root / f"take-{1 + max((int(found[1]) for found in numbers if found), default=0):04d}.mp4"

    def takes(self, videos: Iterable[Path] | None = None) -> Iterator[dict[str, Any]]:
        """These videos, or else all that have a record. A damaged one comes with its `error`."""
        for video in self.root.glob("[!.]*.mp4") if videos is None else videos:
            try:
                take = {"name": video.name, "time": self.file(video.name).stat().st_mtime}
                if record := self._record(video):
                    yield take | self._shown(record) | {"source": Path(str(record.given.get("video", ""))).name}
            except (InputError, OSError) as error:
                yield {"name": video.name, "time": 0, "error": str(error)}

    def _record(self, video: Path) -> VideoRecord | None:
        for name in (video.name, video.stem):
            self.file(str(video.parent / f"{name}.json"))
        return record_of(video)

    def _shown(self, record: VideoRecord) -> dict[str, Any]:
        """The record for the page, with the pictures of `image`, `last_image` and `reference` in its timeline."""
        timeline = self.parse(record.timeline)
        ends = {"image": 0, "last_image": timeline.duration}
        more = (Keyframe(time, str(record.given[key])) for key, time in ends.items() if key in record.given)
        references = [*timeline.references, *map(str, record.given.get("reference", ()))]
        timeline = Timeline(timeline.prompt, timeline.listed, (*timeline.keyframes, *more), references)
        return {"timeline": timeline.to_dict(), "seed": str(record.seed), "size": record.settings.size}

    def add_picture(self, name: str, data: bytes) -> str:
        with self._uploaded(name, data) as draft:
            read_picture(draft, (16, 16))
            stem = re.sub(r"\W+", "-", Path(name).stem)[:40]
            return str(draft.replace(self.root / f"{stem}-{sha256(data).hexdigest()[:12]}{draft.suffix}"))

    def read_timeline(self, name: str, data: bytes) -> dict[str, Any]:
        """The first timeline in a file of any format. Its relative paths are taken to start in this folder."""
        with self._uploaded(name, data) as draft:
            if record := read_record(draft, MAX_BYTES):
                return self._shown(record)
            found = read_timelines(draft)
        timeline = found[0].timeline.with_files(lambda file: file.replace(str(draft.parent), str(self.root)))
        return {"timeline": timeline.to_dict(), "count": len(found)}

    @contextmanager
    def _uploaded(self, name: str, data: bytes) -> Iterator[Path]:
        """A scratch copy, alone in a folder, under a name that its content cannot refer to."""
        with TemporaryDirectory(dir=self.root, prefix=PARTIAL) as scratch:
            draft = Path(scratch, uuid4().hex + re.sub(r"[^\w.]", "", Path(name).suffix.lower())[:10])
            draft.write_bytes(data)
            try:
                yield draft
            except InputError as error:
                raise InputError(str(error).replace(str(draft), name)) from None


def _weight_files(setup: Setup) -> set[str]:
    names = (*map(str, dict(setup).values()), *(lora.path for lora in setup.loras))
    return {name for name in names if Path(name).suffix.lower() == ".safetensors"}
