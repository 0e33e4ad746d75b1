import json
import shutil

import pytest

from mev_wan.annotation.marks import cut_take
from mev_wan.data import read_annotations, read_video, write_annotations

GLOBALS = "background theme style shot_type camera_movement lighting atmosphere subject_profile"


def test_every_label_is_filled_and_marked_and_the_wrong_camera_label_comes_first(desk):
    status, printed = desk.caption()
    assert status == 0 and "disagrees 1, agrees 1" in printed.out
    entry, (take,) = desk.entry(), read_annotations(desk.out)
    assert set(entry["global_prompt"]) == {*GLOBALS.split(), "short_caption", "middle_caption", "long_caption"}
    assert entry["labelled_by"] == dict.fromkeys(entry["global_prompt"], "model-labelled: parrot")
    assert [event.caption for event in take.timeline.events] == ["parrot caption 0", "parrot caption 1"]
    event = entry["events"][1]
    assert (event["camera_motion_label"], event["has_animal"], event["is_cooking"]) == ("static", True, False)
    assert sum(maker == "model-labelled: parrot" for maker in event["labelled_by"].values()) == 14
    rows = desk.rows()
    assert [(row["start"], row["field"], row["flow_check"]) for row in rows[:3]] == [
        ("1.0", "camera_motion_label", "disagrees"),
        ("0.0", "camera_motion_label", "agrees"),
        ("1.0", "has_camera_motion", "disagrees"),
    ]
    assert (len(rows), rows[0]["measured"], rows[1]["measured"]) == (11 + 2 * 14, "pan-right 33%", "static")


def test_a_failure_costs_its_event_and_only_that_is_asked_again(desk):
    desk.model.blocked = {(1, 2)}
    write_annotations(desk.source, [cut_take("007", [0, 1, 2], "test", {}), cut_take("lost", [0, 1], "test", {})])
    status, printed = desk.caption()
    assert status == 0 and "007, the event at 1 s: blocked" in printed.err and "no video named lost" in printed.err
    assert [event["caption"] for event in desk.entry()["events"]] == ["parrot caption 0", ""]
    assert len(json.loads(desk.out.read_text())["videos"]) == 2
    desk.model.blocked, desk.model.asked = set(), []
    assert "Would make 1 calls" in desk.caption("--dry-run")[1].out and not desk.model.asked
    desk.caption()
    assert [question.start for question in desk.model.asked] == [1]


def test_no_answer_at_all_is_an_error(desk):
    desk.model.blocked = {(0, 1), (1, 2), (0, 2)}
    status, printed = desk.caption()
    assert status == 1 and "blocked" in printed.err and not desk.out.exists()


def test_the_users_own_labels_stay_and_are_not_on_the_sheet(desk):
    desk.source = desk.source.with_suffix(".csv")
    desk.source.write_text("video,start,end,caption,has_animal,prompt\n007,0,1,Mine,no,My prompt\n")
    desk.caption()
    entry = desk.entry()
    (event,) = entry["events"]
    assert (entry["global_prompt"]["short_caption"], event["caption"], event["has_animal"]) == (
        "My prompt",
        "Mine",
        False,
    )
    assert event["focus_object"] == "parrot focus_object 0"
    assert {"caption", "has_animal", "short_caption"}.isdisjoint(row["field"] for row in desk.rows())


def test_a_file_edited_by_hand_is_not_overwritten(desk):
    desk.caption()
    desk.out.write_text(edited := desk.out.read_text().replace("parrot caption 0", "By hand"))
    assert (desk.caption()[0], desk.review()[0], desk.out.read_text()) == (1, 1, edited)


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_a_label_edited_by_hand_is_a_persons_whatever_its_mark_says(desk, suffix):
    desk.caption()
    edited = json.loads(desk.out.read_text())
    (video,) = edited["videos"]
    video["global_prompt"]["theme"] = "My theme"
    video["events"][0] |= {"caption": "By hand", "has_animal": False, "focus_object": " parrot  focus_object 0"}
    desk.out.write_text(json.dumps(edited))
    desk.source, desk.model.name = desk.out.with_name(f"edited{suffix}"), "macaw"
    write_annotations(desk.source, read_annotations(desk.out))
    desk.out.unlink()
    assert desk.caption()[0] == 0
    entry = desk.entry()
    first = entry["events"][0]
    assert (entry["global_prompt"]["theme"], first["caption"], first["has_animal"]) == ("My theme", "By hand", False)
    marks = [*entry["labelled_by"].items(), *(mark for one in entry["events"] for mark in one["labelled_by"].items())]
    assert sorted(mark for mark in marks if mark[1] not in ("model-labelled: macaw", "test")) == [
        ("caption", "person"),
        ("has_animal", "person"),
        ("theme", "person"),
    ]


def test_ranks_share_the_questions(desk, monkeypatch):
    desk.videos = shutil.copytree(desk.videos, desk.out.parent / "videos")
    shutil.copy(desk.videos / "007.mp4", desk.videos / "b.mp4")
    write_annotations(desk.source, [cut_take("007", [0, 1], "test", {}), cut_take("b", [1, 2], "test", {})])
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        desk.model.asked = []
        assert desk.caption()[0] == 0 and desk.out.exists() == (rank == 0)
        assert [question.start for question in desk.model.asked] == [rank, rank]
    assert len(read_annotations(desk.out)) == 2


def test_a_release_keeps_its_tables_and_is_shown_whole(desk, toy_release, tmp_path):
    desk.videos = desk.source = shutil.copytree(toy_release, tmp_path / "release")
    (desk.source / "metadata").mkdir()
    (desk.source / "metadata" / "events.csv").write_text("uuid,event_id,has_animal,tar_member\ntoy-00000,1,False,\n")
    takes = read_annotations(desk.source)
    write_annotations(desk.source / "annotations" / "mev.json", takes[:1])
    status, printed = desk.caption()
    assert status == 0, printed.err
    assert [event["has_animal"] for event in desk.entry()["events"][:2]] == [False, True]
    whole, *events = sorted(desk.model.asked, key=lambda question: question.end or 0)
    assert len(read_video(whole.video, 2)) == 6
    assert sorted(question.end for question in events) == sorted(event.duration for event in takes[0].timeline.events)
