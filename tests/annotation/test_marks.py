import json

import pytest

from mev_wan.annotation.marks import PERSON, by_model, cut_take, makers, with_event_labels, with_global_labels
from mev_wan.data import UNCAPTIONED, read_annotations, write_annotations
from mev_wan.data.annotations.labels import labels_of

GLOBAL = ["background", "theme", "style", "shot_type", "camera_movement", "lighting", "atmosphere", "subject_profile"]
EVENT = {
    "caption": "It yawns.",
    "focus_object": "rabbit",
    "camera_motion_label": "pan-left",
    "camera_motion_desc": "The camera turns left.",
    "has_animal": True,
    "is_cooking": False,
    "vbench_scores": {"imaging_quality": 0.5},
}


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_everything_that_stages_add_survives_a_file(tmp_path, suffix):
    described = {name: f"the {name}" for name in [*GLOBAL, "short_caption", "middle_caption", "long_caption"]}
    take = cut_take("a.mp4", [0, 1.5, 4], by_model("cutter"), {"duration": 4.0})
    take = with_global_labels(with_event_labels(take, 1, EVENT, by_model("writer")), described, by_model("writer"))
    take = with_event_labels(take, 1, {"focus_object": "rabbit"}, PERSON)
    write_annotations(tmp_path / f"a{suffix}", [take])

    (back,) = read_annotations(tmp_path / f"a{suffix}")
    assert back.timeline == take.timeline
    assert [event.caption for event in back.timeline.events] == [UNCAPTIONED, "It yawns."]
    assert (back.timeline.prompt, back.fields["global_prompt"]) == ("the short_caption", described)
    assert EVENT.items() <= back.records[1].fields.items()
    assert labels_of(back.records[1]) == (
        {"has_animal": True, "is_cooking": False},
        "pan-left",
        {"imaging_quality": 0.5},
    )
    assert makers(back.fields) == dict.fromkeys(described, "model-labelled: writer")
    marks = dict.fromkeys(EVENT, "model-labelled: writer") | {"times": "model-labelled: cutter", "focus_object": PERSON}
    assert makers(back.records[1].fields) == marks

    write_annotations(tmp_path / "b.json", [with_event_labels(back, 0, {"caption": "It wakes."}, PERSON)])
    assert "needs_caption" not in (tmp_path / "b.json").read_text()


def test_prepare_refuses_events_with_no_caption(tmp_path, cli):
    write_annotations(tmp_path / "a.json", [cut_take("a.mp4", [0, 1, 2], PERSON, {})])
    assert UNCAPTIONED not in (tmp_path / "a.json").read_text()
    status, output = cli("prepare", tmp_path / "a.json", "--videos", tmp_path, "--model=nano", "--out", tmp_path / "c")
    assert status == 1
    assert "has no caption yet; run `mev-wan dataset caption`" in output.err


def test_inspect_and_split_accept_events_with_no_caption(tmp_path, cli):
    write_annotations(tmp_path / "a.json", [cut_take("a.mp4", [0, 1, 2], PERSON, {})])
    _, output = cli("inspect", tmp_path / "a.json", "--json")
    summary = json.loads(output.out)
    assert (summary["events"], summary["caption_words"], summary["skipped"]) == (2, {}, [])
    assert "2 events have no caption yet" in output.err
    assert cli("dataset", "split", tmp_path / "a.json", "--out", tmp_path / "splits.json")[0] == 0
    assert list(json.loads((tmp_path / "splits.json").read_text())["videos"]) == ["a.mp4"]
