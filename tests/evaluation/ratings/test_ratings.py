import csv
import json

import av
import pytest

from mev_wan import Event
from mev_wan.data import read_video, write_video
from mev_wan.errors import InputError
from mev_wan.evaluation.methods import read_methods
from mev_wan.evaluation.ratings.sheet import Item, Key, RatedVideo, read_filled, write_sheet
from tests.evaluation.saved_results import save_failure, save_result, write_clip

METHODS = {"sparrow": 0, "walrus": 200}  # and the shade at which their videos start
KEY = Key(
    videos={"v1": RatedVideo(method="", prompt_key="", story="", seed=0, judge={"happens-1": 1, "transition-1": 5})}
)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Six prompts of two events. The second happens in every sparrow video, and in no walrus one."""
    root = tmp_path_factory.mktemp("judged")
    for name, shade in METHODS.items():
        video = write_clip(root / f"{name}.mp4", 8, shade)
        write_video(video, read_video(video), 16, subtitles=[Event(f"made by {name}", 0, 0.5)])
        for n in range(6):
            save_result(root / name, f"p{n}", [True, name == "sparrow"], video, caption='=HYPERLINK("x"), café')
    save_result(root / "sparrow", "lost", [True, True], root / "sparrow.mp4")
    save_failure(root / "walrus", "lost", 2)
    return {name: root / name for name in METHODS}


@pytest.fixture(scope="module")
def sheet(judged, tmp_path_factory):
    root = tmp_path_factory.mktemp("sheet")
    key = write_sheet(read_methods(judged), root / "raters", root / "key.json")
    with (root / "raters" / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        return root, key, list(csv.DictReader(file))


def test_the_sheet_is_blind_and_the_key_is_right(sheet):
    root, key, rows = sheet
    order = [video.method for video in key.videos.values()]
    assert sorted(order) == ["sparrow"] * 6 + ["walrus"] * 6
    assert order not in (sorted(order), sorted(order)[::-1], order[:2] * 6)
    for file in (root / "raters").rglob("*.*"):
        assert not any(name.encode() in file.read_bytes() or name in file.name for name in METHODS)
    for name, video in key.videos.items():
        copy = root / "raters" / "videos" / f"{name}.mp4"
        assert read_video(copy)[0].mean() == pytest.approx(METHODS[video.method], abs=4)
        with av.open(copy) as container:
            assert len(container.streams) == 1
    assert len(rows) == 12 * 6 and {row["answer"] for row in rows} == {""}
    assert all("café" in row["question"] and row["question"][0] != "=" for row in rows)
    assert "from 0.0 s to 0.2 s" in rows[1]["question"]


def test_a_sheet_or_key_is_never_replaced_and_the_key_stays_out_of_the_folder(cli, judged, tmp_path):
    words = "ratings", "sheet", *judged.values(), "--prompts=1"
    assert cli(*words, "--out", tmp_path / "a")[0] == 0
    before = (tmp_path / "a.key.json").read_text()
    for options, message in [
        (("--out", tmp_path / "a", "--key", tmp_path / "k"), "never replaced"),
        (("--out", tmp_path / "b", "--key", tmp_path / "a.key.json"), "never replaced"),
        (("--out", tmp_path / "b", "--key", tmp_path / "b" / "k"), "must not be in the folder"),
    ]:
        status, printed = cli(*words, *options)
        assert status == 1 and message in printed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a.key.json"]
    assert (tmp_path / "a.key.json").read_text() == before and len(json.loads(before)["videos"]) == 2


def test_a_video_that_cannot_be_copied_leaves_nothing(cli, tmp_path):
    save_result(tmp_path / "a", "p", [True], tmp_path / "gone.mp4")
    status, printed = cli("ratings", "sheet", tmp_path / "a", "--out", tmp_path / "out")
    assert status == 1 and "gone.mp4" in printed.err
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_agreement_worked_by_hand(cli, sheet, judged, tmp_path):
    root, key, rows = sheet

    def fill(name, rule):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row in rows[::-1]:
                video, unit = key.items()[row["item"]]
                writer.writerow(row | {"answer": rule(unit, key.videos[video].judge[unit])})
        return f"{name}={tmp_path / name}"

    def figures(*words):
        status, printed = cli("ratings", "agree", *words, "--key", root / "key.json", "--out", tmp_path / "found")
        assert status == 0
        pairs = json.loads((tmp_path / "found").read_text())["pairs"]
        (tmp_path / "found").unlink()
        return {
            " ".join(pair["raters"]): {
                name: (one["questions"], one["kappa"]["value"], one["spearman"]["value"])
                for name, one in pair["metrics"].items()
            }
            for pair in pairs
        }, printed.out

    same = fill("ann", lambda unit, said: said)
    harsh = fill("bo", lambda unit, said: {"happens-1": "no", "timing-1": "", "transition-1": 6 - said}.get(unit, said))
    found, printed = figures(same, harsh)
    assert found["judge ann"] == {"eea": (24, 1, 1), "eoa": (12, 1, 1), "tga": (24, 1, 1), "btc": (12, 1, 1)}
    # EEA: they agree on half; the judge says yes to 3/4 and bo to 1/4, so chance gives 3/8, and κ = 0.2.
    assert found["judge bo"]["eea"] == found["ann bo"]["eea"] == pytest.approx((24, 0.2, 1))
    assert found["judge bo"]["btc"] == (12, -1, -1)
    assert found["judge bo"]["tga"] == (12, 1, None)  # no video has all its answers
    assert found["judge people"]["eea"] == (12, 1, 1)  # they split evenly on each first event
    assert "bo left 12 of 72 questions unanswered" in printed

    swapped = f"sparrow={judged['walrus']}", f"walrus={judged['sparrow']}"
    assert figures(same, "--results", *swapped)[0]["judge ann"]["eoa"] == (12, -1, -1)


@pytest.mark.parametrize(
    "text",
    [
        "item,answer\nv1-happens-1,yes\nv1-transition-1,4.5\n",
        "\ufeffRatings;;\r\n\r\nItem;Answer ;Notes\r\nV1-TRANSITION-1;4,5;\r\n;;\r\nv1-happens-1; Y;sure\r\n;;done",
        "answer\titem\nTRUE\tv1-happens-1\n4.5/5\tv1-transition-1\n1\tv1-happens-1\n",
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert read_filled(tmp_path / "s.csv", KEY) == {Item("v1", "happens-1"): 1, Item("v1", "transition-1"): 4.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,answer\nv1-happens-1,maybe", "line 2: the answer must be yes or no, not 'maybe'"),
        ("item,answer\nv1-happens-1,4", "line 2: the answer must be yes or no"),
        ("item,answer\nv1-transition-1,yes", "line 2: a transition is rated from 1 to 5"),
        ("item,answer\nv1-transition-1,0", "from 1 to 5"),
        ("item,answer\nv2-happens-1,yes", "line 2: the key has no item 'v2-happens-1'"),
        ("item,answer\nv1-happens-1,yes\nv1-happens-1,no", "line 3: line 2 gives v1-happens-1 another answer"),
        ("item,answer\nv1-happens-1,", "its answer column is empty"),
        ("item,score\nv1-happens-1,1", "lacks answer"),
    ],
)
def test_a_wrong_sheet_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=f"s.csv: .*{message}"):
        read_filled(tmp_path / "s.csv", KEY)
