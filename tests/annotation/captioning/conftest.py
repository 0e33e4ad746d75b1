import csv
import json

import numpy as np
import pytest

from mev_wan.annotation.marks import cut_take
from mev_wan.data import write_annotations, write_video
from mev_wan.vlm import VisionLanguageModel
from mev_wan.vlm.model import Failure, parse_answer
from tests.annotation.captioning.scenes import film, texture


class Parrot(VisionLanguageModel):
    """Fills each text with its field's name and the stretch, and says that every camera stands still."""

    def __init__(self):
        self.name, self.asked, self.blocked = "parrot", [], set()

    def ask(self, question):
        self.asked.append(question)
        if (question.start, question.end) in self.blocked:
            return Failure("blocked")
        answer = {
            name: name == "has_animal" if field.annotation is bool else f"{self.name} {name} {question.start:g}"
            for name, field in question.schema.model_fields.items()
        }
        return parse_answer(question, json.dumps(answer | {"camera_motion_label": "Static"}), "1", {})


class Desk:
    """One video, 007, that stands still for a second and then pans right for one."""

    def __init__(self, folder, videos, cli):
        self.videos, self.cli, self.model = videos, cli, Parrot()
        self.source, self.out, self.sheet = (folder / name for name in ("events.json", "out.json", "out.review.csv"))
        write_annotations(self.source, [cut_take("007", [0, 1, 2], "test", {})])

    def caption(self, *options):
        where = "--videos", self.videos, "--out", self.out, "--model", "local:a/b"
        return self.cli("dataset", "caption", self.source, *where, *options)

    def review(self, *options):
        return self.cli("dataset", "review", self.out, self.sheet, *options)

    def entry(self):
        return json.loads(self.out.read_text())["videos"][0]

    def rows(self):
        with self.sheet.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def save(self, rows, **dialect):
        with self.sheet.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), **dialect)
            writer.writeheader()
            writer.writerows(rows)

    def edit(self, start, field, **cells):
        self.save([row | cells if (row["start"], row["field"]) == (start, field) else row for row in self.rows()])


@pytest.fixture(scope="session")
def pan_videos(tmp_path_factory):
    pytest.importorskip("cv2")
    folder = tmp_path_factory.mktemp("pan")
    write_video(folder / "007.mp4", film(texture(0), 0.03, path=np.r_[np.zeros(12), 0:12] - 6), 12)
    return folder


@pytest.fixture
def desk(tmp_path, pan_videos, cli, monkeypatch):
    desk = Desk(tmp_path, pan_videos, cli)
    monkeypatch.setattr("mev_wan.cli.dataset.caption.model_from", lambda _: desk.model)
    return desk
