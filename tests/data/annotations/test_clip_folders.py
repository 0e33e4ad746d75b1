import shutil

import numpy as np
import pytest

from mev_wan.data import Footage, read_annotations, write_annotations, write_video
from mev_wan.errors import InputError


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


@pytest.mark.parametrize(
    "text",
    [
        "a {red|blue} car",
        "{red|{navy|sky} blue} car,\n{2::fast|slow}",
        "a (red|blue) or [green|grey] car<|endoftext|>",
        "1girl, solo ||| smile, outdoors",
        'a sign reads "Cafe | Bar"',
        "a sign reads “Cafe | Bar”,\nand another 'Eat | Drink'",
        "1girl, solo\n1boy, hat\n2girls",
        "2 dogs run\n3 cats watch\n35mm film, 16:9",
        "1990s style\n80s music",
        "A man (30s) greets a woman (20s), born (1920-1930), at 10:30.",
    ],
)
def test_a_caption_may_hold_bars_and_numbers(clip, tmp_path, text):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert read(tmp_path) == ({"a.mp4": [(" ".join(text.split()), 0, 2)]}, "")


def test_only_a_free_bar_separates_events(clip, tmp_path):
    (tmp_path / "a.txt").write_text('a {red|blue} 5" nail | the dog\'s 6" nail')
    assert read(tmp_path)[0] == {"a.mp4": [('a {red|blue} 5" nail', 0, 1), ("the dog's 6\" nail", 1, 2)]}


@pytest.mark.parametrize(
    "text",
    [
        "(at 0 seconds: it sits)\n(at 1 second: it runs)",
        "A dog. (at 0 seconds: it sits) (at 1 second: it runs)",
        "(at 1 second: it runs)",
        "Shot 0-1: it sits\r\nShot 1-2: it runs",
        "Scene 1: it sits\nScene 2: it runs",
        "[0s-1s] it sits\n[1s-2s] it runs",
        "A dog. [0s-1s] it sits [1s-2s] it runs",
        "[0-1.5s] it sits",
        "it sits (0-1s), then it runs (1-2s)",
        "- 0:00 it sits\n- 0:01 it runs",
        "**0s to 1s** it sits\n**1s to 2s** it runs",
        "1. it sits\n2. it runs",
        "0.0\t1.0\tit sits\n1.0\t2.0\tit runs",
        "0,1,it sits\n1,2,it runs",
    ],
)
def test_times_never_end_up_in_a_caption(clip, tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    takes, skipped = read(tmp_path)
    assert not takes and "a.txt: its lines look like events" in skipped


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'video,prompt\na.mp4,"it sits, 0-1 | wet"'),
        ("metadata.csv", "id;file_name;duration;fps;text\n1;a.mp4;30;16;it sits, 0-1 | wet"),
        ("captions.csv", 'caption,media_path\n"it sits, 0-1 | wet",a.mp4'),
        ("metadata.jsonl", '{"file_name": "a.mp4", "text": "it sits, 0-1 | wet", "licence": "CC0"}\n'),
        ("metadata.json", '[{"video": "a.mp4", "prompt": "it sits, 0-1 | wet"}]'),
    ],
)
def test_a_table_may_list_whole_clips(clip, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path) == read(tmp_path / name) == ({"a.mp4": [("it sits, 0-1 | wet", 0, 2)]}, "")
    (tmp_path / "a.txt").write_text("it runs")
    assert read(tmp_path)[0] == {"a.mp4": [("it runs", 0, 2)]}


def test_a_clip_list_names_clips_from_its_own_folder_and_lists_its_faults(clip, tmp_path):
    for split in ("train", "test"):
        (tmp_path / split / "clips").mkdir(parents=True)
        shutil.copy(clip, tmp_path / split / "clips")
        shutil.copy(clip, tmp_path / split / "b.mp4")
        rows = f"file_name,text\nclips/a.mp4,{split}\nb.mp4,one\nb.mp4,two\ngone.mp4,x"
        (tmp_path / split / "metadata.csv").write_text(rows)
    takes, skipped = read(tmp_path)
    assert takes == {f"{split}/clips/a.mp4": [(split, 0, 2)] for split in ("train", "test")}
    assert "line 3: b.mp4 has several rows" in skipped and "has no video named gone.mp4" in skipped


def test_times_under_unknown_names_do_not_make_a_clip_list(clip, tmp_path):
    (tmp_path / "events.csv").write_text("video,onset,offset,caption\na.mp4,0,1,it sits")
    with pytest.raises(InputError, match="the header lacks start, end"):
        read_annotations(tmp_path / "events.csv")
