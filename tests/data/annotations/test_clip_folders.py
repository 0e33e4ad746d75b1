import shutil

import numpy as np
import pytest

from mev_wan.data import Footage, read_annotations, write_annotations, write_video


@pytest.fixture
def clip(tmp_path):
    """Two seconds."""
    write_video(tmp_path / "a.mp4", np.zeros((32, 16, 16, 3), np.uint8), 16)
    return tmp_path / "a.mp4"


def read(folder):
    skipped = []
    takes = read_annotations(folder, skipped.append)
    return {t.id: [(e.caption, e.start, e.end) for e in t.timeline.events] for t in takes}, "\n".join(map(str, skipped))


TWO = [("it sits", 0, 0.5), ("it runs", 0.5, 2)]
YAML = "prompt: a dog\nevents:\n- {caption: it sits, duration: 0.5}\n- {caption: it runs, duration: 1.5}"
SUBRIP = "1\n00:00:00,000 --> 00:00:00,500\nit sits\n\n2\n00:00:00,500 --> 00:00:02,000\nit runs\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "events"),
    [
        ("a.txt", "Close-up: dog #1 at a café,\r\nwet.\r\n", [("Close-up: dog #1 at a café, wet.", 0, 2)]),
        ("A.MP4.TXT", "2-3 people walk", [("2-3 people walk", 0, 2)]),
        ("a.txt", "[trigger] sits", [("[trigger] sits", 0, 2)]),
        ("a.txt", "it sits [1] | it runs [3]", TWO),
        ("a.txt", YAML, TWO),
        ("a.yaml", YAML, TWO),
        ("a.txt", SUBRIP, TWO),
    ],
)
def test_a_text_is_a_caption_or_a_timeline(clip, tmp_path, name, text, events, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path) == ({"a.mp4": events}, "")


def test_whatever_is_not_used_is_listed(clip, tmp_path):
    faults = {
        "empty": (" \n", "empty.txt: the file is empty"),
        "timed": ("0-1: it sits\n1-2: it runs", "timed.txt: its lines look like events"),
        "slip": ("events: [{caption: x, lenght: 1}]", "slip.txt: event 1: unknown key"),
        "twice": ("x", "twice.txt and twice.yaml describe it"),
        "broken": ("x", "broken.mp4: corrupt"),
    }
    for name, (text, _) in faults.items():
        shutil.copy(clip, tmp_path / f"{name}.mp4")
        (tmp_path / f"{name}.txt").write_text(text)
    for name in ("twice.yaml", "broken.mp4", "alone.txt"):
        (tmp_path / name).write_text("x")
    takes, skipped = read(tmp_path)
    assert not takes
    for cause in (*(cause for _, cause in faults.values()), "a.mp4: it has no a.txt", "alone.txt: it has no video"):
        assert cause in skipped


def test_a_spreadsheet_comes_first_and_another_table_does_not(clip, tmp_path):
    (tmp_path / "a.txt").write_text("it sits")
    (tmp_path / "notes.csv").write_text("file,licence\na.mp4,CC0")
    assert read(tmp_path)[0] == {"a.mp4": [("it sits", 0, 2)]}
    (tmp_path / "notes.csv").write_text("video,start,end,caption\na.mp4,0,1,it runs")
    takes, skipped = read(tmp_path)
    assert takes == {"a.mp4": [("it runs", 0, 1)]} and "a.txt" in skipped


def test_clips_of_one_name_stay_apart_and_can_be_written_out(clip, tmp_path):
    (tmp_path / "videos").mkdir()
    for folder in (tmp_path / "videos", tmp_path):
        (folder / "a.txt").write_text(YAML)
    shutil.copy(clip, tmp_path / "videos")
    takes, footage = read_annotations(tmp_path), Footage(tmp_path, beside=True)
    assert [footage.media(take)[0].path for take in takes] == [clip, tmp_path / "videos/a.mp4"]
    write_annotations(tmp_path / "all.json", takes)
    assert [take.timeline for take in read_annotations(tmp_path / "all.json")] == [take.timeline for take in takes]
    assert takes[0].timeline.prompt == "a dog"
