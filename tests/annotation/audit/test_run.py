import csv
import json
import re

import numpy as np
import pytest
from PIL import Image

from benchmarks.studies.audit_copies import COPIES
from mev_wan.annotation.audit.review import PairSheet
from mev_wan.annotation.audit.search import Pair
from mev_wan.data import Splits, Take, read_video, update_splits, write_video
from mev_wan.data.splits import join_copies
from mev_wan.errors import InputError
from mev_wan.evaluation.features import FrameEncoder
from mev_wan.timeline import Event, Timeline
from tests.annotation.captioning.scenes import texture
from tests.fixtures import SHARED

ODD = "=<img src=x>"


def takes_of(*ids):
    return [Take(id, Timeline("", [Event("e", 0, 0.2)])) for id in ids]


class Desk:
    def __init__(self, folder, cli):
        self.folder, self.cli, self.manifest, self.out = folder, cli, folder / "splits.json", folder / "audit"

    def split(self, train, test):
        update_splits(self.manifest, takes_of(*train), fractions=(1, 0, 0))
        update_splits(self.manifest, takes_of(*test), fractions=(0, 0, 1))
        rows = "".join(f"{id},0,0.2,e\n" for id in (*train, *test))
        (self.folder / "takes.csv").write_text("video,start,end,caption\n" + rows)

    def audit(self, *options):
        where = "--videos", self.folder, "--split", self.manifest, "--out", self.out
        return self.cli("dataset", "audit", self.folder / "takes.csv", *where, *options)

    def rows(self):
        with (self.out / "pairs.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(line.replace(";", ",") for line in file)
            return {(row["video_a"].lstrip("'"), row["video_b"]): row for row in rows}

    def answer(self, answers):
        rows = [
            row | {"same": answers.get(pair, row["same"]), "who": "me" * (pair in answers)}
            for pair, row in self.rows().items()
        ]
        lines = [";".join(rows[0]), *(";".join(row.values()) for row in rows)]
        (self.out / "pairs.csv").write_text("\r\n".join(lines))

    def trained(self):
        return {id for id, split in json.loads(self.manifest.read_text())["videos"].items() if split == "train"}


@pytest.fixture
def desk(tmp_path, cli, monkeypatch):
    """A frame's pixels stand in for its features. ODD overlaps b, which overlaps c; x and y are twins in one split."""

    def pixels(_, frames):
        vectors = frames[:, ::32, ::32].reshape(len(frames), -1) - 127.5
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(FrameEncoder, "load", lambda _: None)
    monkeypatch.setattr(FrameEncoder, "__call__", pixels)
    scenes = {ODD: (1, 0, 2), "b": (2, 3), "c": (3, 4), "other": (0, 5), "x": (6,), "y": (6,), "dark": (0,)}
    for id, seeds in scenes.items():
        write_video(tmp_path / f"{id}.mp4", np.stack([texture(seed, 96, 128) * bool(seed) for seed in seeds]), 1)
    desk = Desk(tmp_path, cli)
    desk.split([ODD], ["b", "c", "other", "x", "y", "dark", "lost"])
    return desk


def test_pairs_are_shown_and_nothing_moves_unconfirmed(desk):
    status, printed = desk.audit()
    assert status == 0 and "Pairs to review: 2. Other pairs, within one split: 1" in printed.out
    assert "dark: every frame is blank" in printed.err and "no video named lost" in printed.err
    assert set(desk.rows()) == {(ODD, "b"), ("b", "c")} and desk.trained() == {ODD}
    assert desk.rows()[ODD, "b"]["video_a"] == f"'{ODD}"
    page = (desk.out / "pairs.html").read_text()
    assert ODD not in page and "&lt;img src=x&gt; at 2.5 s" in page
    pictures = [np.array(Image.open(desk.out / name), float) for name in re.findall(r'src="(pictures/.*?)"', page)]
    assert abs(pictures[0] - pictures[1]).mean() < 5 and abs(pictures[2] - pictures[3]).mean() < 5
    assert abs(pictures[0] - pictures[2]).mean() > 30


def test_confirmed_pairs_move_together_and_stay_together(desk):
    desk.audit()
    desk.answer({("b", "c"): "Yes"})
    assert "Pairs to review: 1." in desk.audit()[1].out and desk.trained() == {ODD}
    desk.answer({(ODD, "b"): "x"})
    printed = desk.audit()[1].out
    assert "Moved c from test to train" in printed and "Pairs to review: 0." in printed
    assert desk.trained() == {ODD, "b", "c"}
    extended = update_splits(desk.manifest, takes_of("b", "c", "new", "copy"), {"c": "h", "copy": "h"}, seed=5)
    assert [extended.of(id) for id in ("b", "c", "copy", "new")] == ["train", "train", "train", "test"]
    assert {ODD, "b", "c", "copy"}.isdisjoint(update_splits(desk.manifest, [], excluded={"b"}).videos)
    assert desk.audit()[0] == 0


def test_a_rejected_pair_is_not_asked_again_and_notes_are_kept(desk):
    desk.audit()
    desk.answer({(ODD, "b"): "no"})
    assert "Pairs to review: 0." in desk.audit()[1].out and desk.trained() == {ODD}
    assert [(pair, row["same"], row["who"]) for pair, row in desk.rows().items()] == [((ODD, "b"), "no", "me")]
    desk.answer({(ODD, "b"): "maybe"})
    assert "pairs.csv: line 2: same is 'maybe'" in desk.audit()[1].err


REMARK = "Ask Bo; he filmed it,\n  twice"
EDITS = {
    "a keyless row": lambda table: table.append([""] * 8 + [REMARK, ""]),
    "a keyless row, under same": lambda table: table.append([""] * 7 + [REMARK]),
    "a short row": lambda table: table.insert(2, [REMARK]),
    "a formula's start": lambda table: table.append(["'=" + REMARK]),
    "a title": lambda table: table.insert(0, ["Ask Bo"]),
    "a note": lambda table: table[2].__setitem__(8, REMARK),
    "a figure": lambda table: table[2].__setitem__(5, REMARK),
    "right of the table": lambda table: table[2].extend(["", REMARK]),
    "a copied row": lambda table: table.insert(2, [*table[2][:8], REMARK, table[2][9]]),
    "an unnamed column": lambda table: [row.insert(1, REMARK * (row is table[2])) for row in table],
    "a column of their own": lambda table: [row.append(["Source", "", REMARK][n]) for n, row in enumerate(table)],
}


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("edit", EDITS)
def test_whatever_a_person_writes_on_the_sheet_outlives_its_rewriting(edit, delimiter, tmp_path):
    splits = Splits(videos={"a": "train", "b": "test", "c": "test", "d": "test"})
    first, second, third = (Pair("a", id, 0.9, (0, 0), 0.5) for id in "bcd")
    path = tmp_path / "pairs.csv"

    def read():
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    PairSheet(path, splits).update([first, second], splits)
    written, table = read(), read()
    EDITS[edit](table)
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(table)
    assert PairSheet(path, splits).update([third], splits) == ["3"]
    theirs = [row for row in table if "Ask Bo" in "".join(row) or "key" in row]
    assert [row for row in read() if "d" not in row] == theirs and len(read()) == len(theirs) + 1
    assert written[1] not in read() and PairSheet(path, splits).answers == {}


def test_a_sheet_cut_down_to_its_answers_gets_its_columns_back(tmp_path):
    splits, path = Splits(videos={"a": "train", "b": "test", "c": "test"}), tmp_path / "pairs.csv"
    PairSheet(path, splits).update([Pair("a", "b", 0.9, (0, 0), 0.5)], splits)
    path.write_text(f"Same;Key\nno;{path.read_text().split(',')[-1].strip()};blurred\n")
    PairSheet(path, splits).update([Pair("a", "c", 0.9, (0, 0), 0.5)], splits)
    new, old = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    assert (new["video_b"], old[""], PairSheet(path, splits).answers) == ("c", "blurred", {("a", "b"): False})


@pytest.mark.parametrize(
    ("text", "cause"),
    [("same,key\nyes,\n", "line 2: the key is ''"), ("key,same\nk{0}-{0},no,yes\n", "line 2: has more cells")],
)
def test_an_answer_is_never_taken_for_a_remark(text, cause, tmp_path):
    (tmp_path / "pairs.csv").write_text(text.format("0" * 12))
    with pytest.raises(InputError, match=cause):
        PairSheet(tmp_path / "pairs.csv", Splits(videos={}))


def test_an_encoder_that_changed_in_its_folder_is_run_again(desk, tmp_path):
    (weights := tmp_path / "encoder" / "model.safetensors").parent.mkdir()
    counts = []
    for content in ("one", "one", "two"):
        weights.write_text(content)
        desk.audit("--encoder", weights.parent)
        counts.append(len(list((desk.out / "pairs.html.work" / "features").glob("*/*"))))
    assert counts == [7, 7, 14]


def test_bad_options_are_refused(desk):
    assert "above 0 and up to 1" in desk.audit("--threshold", 75)[1].err
    desk.manifest.write_text('{"format_version": 1, "videos": {"z": "test"}}')
    assert "has none of these takes" in desk.audit()[1].err


def test_a_first_manifest_is_joined_through_its_hashes(tmp_path):
    path, videos = tmp_path / "old.json", {"a": "validation", "b": "test", "c": "test", "d": "train", "e": "test"}
    content = {"b": ["h"], "c": ["h"], "d": ["late"], "e": ["late"]}
    path.write_text(json.dumps({"format_version": 1, "seed": 3, "videos": videos, "content": content}))
    splits, moved = join_copies(path, [("b", "a")])
    assert (moved, splits.seed) == ({"b": "test", "c": "test"}, 3)
    assert splits.videos == videos | {"b": "validation", "c": "validation"}
    assert json.loads(join_copies(path, [], [("a", "b")])[0].model_dump_json())["content"] == content
    with pytest.raises(InputError, match="take z is in no split"):
        join_copies(path, [("a", "z")])


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
def test_dinov2_finds_a_trimmed_cropped_rescaled_copy_and_nothing_else(tmp_path, cli):
    street = read_video(SHARED / "footage" / "bikes.mp4", 8)[56:]
    black = np.zeros_like(street[:8])
    write_video(tmp_path / "street.mp4", np.concatenate([black, street]), 8)
    write_video(
        tmp_path / "cars.mp4", np.concatenate([black, read_video(SHARED / "footage" / "bikes.mp4", 8)[12:20]]), 8
    )
    write_video(tmp_path / "copy.mp4", COPIES["all-at-once"][0](street)[:, :108], 8, 30)
    desk = Desk(tmp_path, cli)
    desk.split(["street"], ["copy", "cars"])
    assert desk.audit()[0] == 0 and set(desk.rows()) == {("copy", "street")}
